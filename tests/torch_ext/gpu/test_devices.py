"""Plans for CUDA devices, made from fake tensors."""

import functools

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from torchkiln.torch_ext import devices
from torchkiln.torch_ext.compiler import compile_graph
from torchkiln.torch_ext.graph.decompositions import DECOMPOSITIONS
from torchkiln.torch_ext.options import parse_options
from torchkiln.torch_ext.runtime.gpu.interpreter import Interpreter
from torchkiln.torch_ext.runtime.plan import PythonCall
from torchkiln.torch_ext.torch_compat import FakeTensorMode

aten = torch.ops.aten
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture
def plan_of(monkeypatch):
    monkeypatch.setattr(devices, "triton_obstacle", lambda _: None)
    monkeypatch.setattr(devices, "device_for", functools.cache(lambda _: Interpreter()))

    def plan(function, *tensors, **options):
        with FakeTensorMode(), torch.no_grad():
            fakes = [torch.empty(shape, device=device) for shape, device in tensors]
            module = make_fx(function, DECOMPOSITIONS, tracing_mode="fake")(*fakes)
            return compile_graph(module, parse_options(options), "inference").plan

    return plan


def calls(plan):
    return [str(step.target).split(".")[1] for step in plan.steps if isinstance(step, PythonCall)]


def test_each_device_gets_its_own_kernels_and_memory(plan_of):
    def function(host, x, y):
        moved = aten._to_copy(host.softmax(0), device=SECOND)
        return [(moved * y).softmax(0).softmax(1), x.softmax(0).softmax(1)]

    plan = plan_of(function, ((90, 300), "cpu"), ((90, 300), FIRST), ((90, 300), SECOND))
    assert {segment.device for segment in plan.segments} == {None, FIRST, SECOND}
    assert plan.kernels and calls(plan) == ["_to_copy"]
    for segment in plan.segments:
        assert {layout.device for layout in segment.allocate} == {segment.device or torch.device("cpu")}


def test_arithmetic_on_a_host_scalar_joins_the_kernel_that_uses_it(plan_of):
    plan = plan_of(lambda x, rate: [x * (1 - rate.exp()) + 1], ((500,), SECOND), ((), "cpu"))
    [segment] = plan.segments
    assert (segment.device, len(segment.launches), calls(plan)) == (SECOND, 1, ["upload"])


def test_the_cpp_target_leaves_a_gpu_to_aten(plan_of):
    plan = plan_of(lambda x: [x.exp().sin()], ((500,), FIRST), target="cpp")
    assert not plan.segments and calls(plan) == ["exp", "sin"]


def test_cudas_own_spellings_of_norms_are_generated(plan_of):
    def function(x, weight, bias, mean, variance):
        normalized = aten.cudnn_batch_norm(x, weight, bias, mean, variance, False, 0.1, 1e-5)[0]
        return [aten._fused_rms_norm(normalized, [8], weight, 1e-6)[0]]

    assert calls(plan_of(function, ((2, 8, 8, 8), FIRST), *[((8,), FIRST)] * 4)) == []


def test_a_gpu_that_triton_cannot_serve_gets_a_warning_or_if_asked_for_an_error(plan_of, monkeypatch):
    monkeypatch.setattr(devices, "triton_obstacle", lambda _: "it is too old")
    with pytest.warns(RuntimeWarning, match="cuda:0 to ATen: it is too old"):
        assert calls(plan_of(lambda x: [x.exp()], ((5,), FIRST))) == ["exp"]
    with pytest.raises(RuntimeError, match="cannot run on cuda:0: it is too old"):
        plan_of(lambda x: [x.exp()], ((5,), FIRST), target="triton")


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize(("keys", "is_ours"), [(100, True), (2000, False)])
def test_attention_over_a_few_keys_is_generated(kind, keys, is_ours, plan_of):
    name = f"_scaled_dot_product_{kind}_attention"

    def function(x):
        return [getattr(aten, name)(*[x.bfloat16()] * 3, *([] if kind == "flash" else [None, False]))[0]]

    plan = plan_of(function, ((2, 3, keys, 64), FIRST))
    assert any(getattr(step, "target", None) is getattr(aten, name).default for step in plan.steps) != is_ours
