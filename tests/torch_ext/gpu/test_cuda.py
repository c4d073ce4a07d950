"""What only a real GPU can show."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from torchkiln.torch_ext import Engine
from torchkiln.torch_ext.runtime.gpu.discovery import device_for

from ..generation.models import assert_greedy, make, prompts
from ..harness import DEFAULTS, Compiled, assert_close

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _target_by_device(_triton_target, monkeypatch):
    monkeypatch.delitem(DEFAULTS, "target")


def test_a_graph_may_mix_devices():
    def function(host, x, scale):
        return ((host.softmax(0).cuda() * x).sum(0) * scale.exp()).cpu().tanh() + host[0]

    compiled = Compiled(function).check(torch.randn(9, 30), torch.randn(9, 30).cuda(), torch.tensor(0.3))
    [compilation] = compiled.compilations
    assert compilation.plan.kernels and compilation.plan.gpu_kernels


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_device_other_than_the_current_one(mode):
    compiled = Compiled(lambda x: (x @ x).softmax(0), mode=mode)
    for _ in range(3):
        compiled.check(torch.randn(30, 30, device="cuda:1"))
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_call_waits_for_nothing_and_follows_the_callers_stream(mode):
    def function(table, rows, w):
        return (F.embedding(rows, table) @ w).softmax(1), (table @ w).sum(0)

    table, rows, w = torch.randn(500, 64).cuda(), torch.randint(500, (900,)).cuda(), torch.randn(64, 64).cuda() / 8
    compiled, stream = Compiled(function, mode=mode), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # CUDA may wait for the device when it first loads a kernel, or allocates for a stream.
            table.mul_(-1)
            compiled(table, rows, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1 << 30)
        table.mul_(-2)
        results = compiled(table, rows, w)
        assert not stream.query()
    stream.synchronize()
    for actual, expected in zip(results, function(table, rows, w)):
        assert_close(actual, expected)


def test_long_branches_run_on_streams_of_their_own():
    def function(x, y):
        return (x @ x).tanh().t() + (y @ y).tanh()

    compiled = Compiled(function).check(*(torch.randn(2048, 2048).cuda() / 45 for _ in range(2)))
    [segment] = compiled.compilations[0].plan.segments
    assert len({launch.stream for launch in segment.launches}) == 2


def test_inside_the_users_own_graph():
    compiled, x = Compiled(lambda x: x.softmax(1).sum(0), mode="reduce-overhead"), torch.randn(30, 70).cuda()
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.neg_()
    graph.replay()
    assert_close(result, x.softmax(1).sum(0))


def test_a_graph_outlives_its_neighbours_and_the_mode_that_they_were_captured_in():
    x, w = torch.randn(16, 8192).cuda(), torch.randn(8192, 16).cuda() / 90  # So deep that cuBLAS uses its workspace.
    compiled = Compiled(lambda x, w: (x @ w).tanh(), mode="reduce-overhead")
    with torch.inference_mode():
        for _ in range(3):
            compiled(x, w)
    for given in x, x, x, x.clone(), x:  # The move drops a graph.
        assert_close(compiled(given, w), (x @ w).tanh())
        torch._C._cuda_clearCublasWorkspaces()  # As Inductor does at each capture.
        torch.cuda.empty_cache()


def test_a_sum_of_more_than_two_to_the_31_elements():
    flags = torch.ones(2**16, dtype=torch.bool).cuda().expand(2**15 + 1, -1)
    assert Compiled(lambda x: x.sum())(flags) == 2**31 + 2**16


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_training_through_attention(dtype, mode):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, 0, batch_first=True).cuda()
    exact, layer = copy.deepcopy(layer).double(), layer.to(dtype)
    compiled = Compiled(layer, mode=mode)

    def gradient(forward, x):
        return torch.autograd.grad((forward(x := x.requires_grad_()) * weights).sum(), x)[0].double()

    for _ in range(4):
        x, weights = torch.randn(2, 4, 64, 128, device="cuda").to(dtype).unbind()
        wanted = gradient(exact, x.double())
        errors = [(gradient(forward, x.clone()) - wanted).norm() / wanted.norm() for forward in (compiled, layer)]
        assert errors[0] < 2 * errors[1] + 1e-5


def test_side_streams_are_not_those_that_torch_deals_out():
    ours = device_for(torch.device("cuda", 0)).side_stream(1).cuda_stream
    assert ours not in {torch.cuda.Stream().cuda_stream for _ in range(64)}


BAD_INDEX = """
import torch
from torchkiln.torch_ext.backend import backend
torch.compile(lambda x, i: x[i] + 1, backend=backend)(torch.ones(5).cuda(), torch.tensor([1, 5]).cuda()).cpu()
"""


def test_an_index_out_of_range_stops_the_device_as_in_eager():
    done = subprocess.run([sys.executable, "-c", BAD_INDEX], capture_output=True, text=True)
    assert "device-side assert" in done.stderr and "index out of range" in done.stdout + done.stderr


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_engine_generates_what_the_model_does(mode):
    model, given = make("llama").cuda(), prompts(3, 18, 40)
    with torch.inference_mode():
        engine = Engine(model, {"mode": mode})
    for prompt, result in zip(given, engine.generate(given, 20, stop_ids=[])):
        assert_greedy(model.cpu(), prompt, result, 20)
    settings = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 1, "stop_ids": []}
    assert engine.generate(given[1], 8, **settings) == Engine(model).generate(given[1], 8, **settings)


def test_a_thread_that_has_not_used_the_gpu_can_call():
    compiled, x = Compiled(lambda x: x.softmax(0)), torch.randn(9).cuda()
    compiled(x)
    with ThreadPoolExecutor(1) as other:
        assert_close(other.submit(compiled, x).result(), x.softmax(0))


def test_batch_norm_in_evaluation_returns_its_statistics():
    x, (mean, variance) = torch.randn(4, 3, 5).cuda(), torch.rand(2, 3).cuda()
    Compiled(lambda x: torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 1e-5)).check(x)
