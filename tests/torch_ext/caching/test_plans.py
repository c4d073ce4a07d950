"""The plan cache: what a hit spares, what must be a miss, and what may happen to its files."""

import contextlib
import functools
import os
import random
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch import config as aot_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torchkiln.torch_ext import calibrate, driver
from torchkiln.torch_ext.caching import keys
from torchkiln.torch_ext.caching.plans import PlanCache
from torchkiln.torch_ext.capture.tracing import Capture
from torchkiln.torch_ext.options import parse_options
from torchkiln.torch_ext.toolchain import Cache, current_cache

from ..harness import assert_close, trainable

pytestmark = pytest.mark.slow


@pytest.fixture
def start(monkeypatch):
    """Compiles as a new process would. `start.work` lists the stages that have run since."""
    work = []

    def noting(name, function):
        return lambda *args, **kwargs: work.append(name) or function(*args, **kwargs)

    monkeypatch.setattr(Capture, "run", noting("trace", Capture.run))
    monkeypatch.setattr(driver, "compile_graph", noting("plan", driver.compile_graph))

    def start(function, dynamic=False, **options):
        torch._dynamo.reset()
        work.clear()
        return torch.compile(function, backend="kiln", dynamic=dynamic, options=options or None)

    start.work = work
    return start


def gradients(function, inputs, used):
    results = function(*inputs)
    return torch.autograd.grad(sum(results[n].sum() for n in used), inputs, allow_unused=True)


def test_inference_skips_every_stage(start):
    model, x = nn.Sequential(nn.Linear(6, 7), nn.BatchNorm1d(7), nn.Hardswish()).eval(), torch.randn(3, 6)
    with torch.no_grad():
        for options in {}, {"freeze": True}:
            first = start(model, **options)(x)
            assert start.work == ["trace", "plan"]
            compiled = start(model, **options)
            assert torch.equal(compiled(x), first) and not start.work
        model[0].weight.data.mul_(2)
        assert_close(compiled(x), model(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_skips_every_stage_and_compiles_a_new_backward_without_tracing(start, dynamic):
    def function(x, w):
        hidden = checkpoint(lambda t: (t @ w).relu(), x, use_reentrant=False)
        return hidden.t()[1:] * torch.tensor([3.0]), x.sqrt()

    inputs = [torch.tensor([[0.0, 1, 4]] * 5, requires_grad=True), trainable(3, 7)]
    for used, work in ([0], ["trace", "plan", "plan"]), ([0], []), ([0, 1], ["plan"]), ([0, 1], []):
        torch.testing.assert_close(gradients(start(function, dynamic), inputs, used), gradients(function, inputs, used))
        assert start.work == work


def test_a_hit_writes_to_its_inputs_and_checks_their_overlap(start):
    def function(a, b):
        return a.mul_(2) + b * 5

    for _ in range(2):
        compiled, a = start(function), torch.ones(4)
        assert compiled(a, torch.ones(4)).tolist() == [7] * 4 and a._version > 0
    assert not start.work
    memory = torch.ones(6)
    assert compiled(memory[:4], memory[2:]).tolist() == [12, 12, 7, 7]


def test_a_hit_guards_what_tracing_assumed(start):
    def function(x):
        return F.interpolate(x, size=8, mode="nearest") + x.reshape(-1, 2)[0, 0]

    for _ in range(2):
        compiled = start(function, dynamic=True)
        assert_close(compiled(x := torch.randn(2, 3, 8)), function(x))
    assert not start.work
    assert_close(compiled(x := torch.randn(2, 3, 14)), function(x))


def test_a_custom_operator_is_traced_again_and_keeps_its_plan(start):
    def define(slope):
        operator = torch.library.custom_op(
            "plans_test::twice", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        operator.register_fake(torch.empty_like)
        operator.register_autograd(lambda context, gradient: gradient * slope)

    def function(x):
        return [torch.ops.plans_test.twice(x + 1)]

    for slope, work in (2, ["trace", "plan", "plan"]), (2, ["trace"]), (3, ["trace", "plan"]):
        define(slope)
        assert gradients(start(function), [trainable(2)], [0])[0].tolist() == [slope] * 2 and start.work == work


def test_code_that_dynamo_does_not_see_may_change(start, monkeypatch):
    factors = []
    monkeypatch.setattr(F, "softsign", functools.wraps(F.softsign)(lambda x: x * factors[-1]))
    hidden = torch.compiler.allow_in_graph(lambda x: x * factors[-1])
    for factor in 2, 3:
        factors.append(factor)
        assert start(lambda x: hidden(x))(torch.ones(1)).item() == factor
        assert start(lambda x: F.softsign(x))(torch.ones(1)).item() == factor


def test_quantizing_depends_on_the_weights_and_warns_again(start):
    model, x = nn.Sequential(nn.Embedding(300, 64), nn.LayerNorm(64), nn.Linear(64, 128)), torch.arange(40)
    with torch.no_grad():
        for quantize in "int8", calibrate(model, [x]):
            results = []
            for work in ["trace", "plan"], []:
                with pytest.warns(RuntimeWarning, match="did not quantize.*\n.*0.weight"):
                    results.append(start(model, quantize=quantize)(x))
                assert start.work == work
            assert torch.equal(*results)
        model[1].weight[3] = 50
        with pytest.warns(RuntimeWarning):
            start(model, quantize="int8")(x)
        assert start.work == ["trace", "plan"]


def test_control_flow_and_the_triton_target_are_stored(start):
    def function(x):
        return torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.cumsum(0), (x,))

    for options in {}, {"target": "triton"}:
        for _ in range(2):
            compiled = start(function, **options)
            for x in torch.ones(5), -torch.ones(5):
                assert_close(compiled(x), function(x))
        assert not start.work


def key_of(function=None, x=None, **options):
    found = []

    def backend(module, inputs):
        found.append(PlanCache(module, inputs, parse_options(options)).key)
        return module.forward

    torch._dynamo.reset()
    function = eval(f"lambda x: {function or 'x * 0.0'}")
    with contextlib.suppress(RuntimeError):  # Only the key matters, and a mode may refuse the call.
        torch.compile(function, backend=backend)(torch.ones(2, 3) if x is None else x)
    return found[0]


@contextlib.contextmanager
def setting(change, new, old):
    change(new)
    try:
        yield
    finally:
        change(old)


def test_whatever_can_change_a_plan_changes_the_key():
    ones, threads = torch.ones(2, 3), torch.get_num_threads()
    modes = [
        torch.no_grad(),
        torch.autocast("cpu"),
        torch.autocast("cpu", torch.float16),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False),
        aot_config.patch(activation_memory_budget=0.5),
        setting(torch.set_float32_matmul_precision, "medium", "highest"),
        setting(torch.use_deterministic_algorithms, True, False),
        setting(torch.set_default_dtype, torch.float64, torch.float32),
        setting(torch.set_flush_denormal, True, False),
        setting(torch.set_num_threads, threads + 1, threads),
        mock.patch.object(torch, "__version__", "2.99"),
        mock.patch.object(keys, "package_digest", lambda: "newer"),
        mock.patch.object(keys, "cpu_features", lambda: frozenset({"other"})),
        mock.patch.dict(os.environ, {"CXX": "no-such-compiler"}),
    ]
    found = [key_of(x=ones)]
    assert found[0] == key_of(x=ones) == key_of(x=torch.ones(9)[3:].view(2, 3))
    for mode in modes:
        with mode, mock.patch("warnings.warn"):
            found.append(key_of(x=ones))
    found += map(
        key_of, ["x * -0.0", "x * 0", "x * False", "x + 0.0", "x[1:]", "x[:1]", "x[..., :1]", "x[[0]]", "x[0,]"]
    )
    others = ones.double(), ones[:1], torch.ones(3, 2).t(), trainable(2, 3), trainable(2, 3) * 1, nn.Parameter(ones)
    found += [key_of(x=each) for each in others]
    found += [key_of("x.as_strided([2], [1], 0)", x) for x in (ones, torch.ones(9)[3:].view(2, 3))]
    found += [key_of(**each) for each in ({"freeze": True}, {"disable": "cse"}, {"mode": "max-autotune"})]
    assert None not in found and len(set(found)) == len(found)
    assert key_of(check=True) is None


def test_a_damaged_or_missing_entry_is_made_again(start):
    def function(x):
        return [x.tanh() * 11]

    before, inputs = set(current_cache().folder.glob("*.plan")), [trainable(4)]
    with mock.patch.object(Cache, "store_plan", autospec=True, side_effect=Cache.store_plan) as store:
        expected = gradients(start(function), inputs, [0])
    entries = [path for call in store.call_args_list for path in current_cache().folder.glob(f"*{call.args[1]}.plan")]
    assert len(entries) == 4 and before.isdisjoint(entries)
    for number, path in enumerate(entries):
        content = path.read_bytes()
        assert zlib.decompressobj().decompress(content).startswith(b'{"@class"')  # JSON, and no pickle.
        place = random.randrange(len(content))
        flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
        path.write_bytes([flipped, content[:-9], b"", entries[0].read_bytes()][number])
        assert torch.equal(gradients(start(function), inputs, [0])[0], expected[0]) and start.work


def test_writers_may_race_and_the_limit_holds(tmp_path):
    caches = [Cache(tmp_path, limit=40_000) for _ in range(2)]

    def work(number):
        key = f"{number % 30:032x}"
        caches[number % 2].store_plan(key, key.encode() * 60)
        return caches[0].find_plan(key) in (None, key.encode() * 60)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(200)))
    caches[0].store_plan("f" * 32, bytes(20_000))
    assert 10_000 < caches[0].usage().bytes <= 40_000 * 17 / 16 + 4 * 2000 and not caches[0].find_plan("f" * 32)


SCRIPT = """
import logging, sys, torch
logging.basicConfig(stream=sys.stdout)
logging.getLogger("torchkiln.build").setLevel(logging.INFO)
x = torch.linspace(0, 1, 5, requires_grad=True)
torch.compile(lambda x: x.exp().flip(0).roll(2) * 13, backend="kiln")(x).sum().backward()
assert torch.allclose(x.grad, x.exp() * 13)
print("torchkiln.torch_ext.compiler" in sys.modules)
"""


def test_a_second_process_builds_nothing_and_does_not_import_the_compiler():
    first, second = (subprocess.check_output([sys.executable, "-c", SCRIPT], text=True) for _ in range(2))
    assert "Built" in first and first.endswith("True\n") and second == "False\n"
