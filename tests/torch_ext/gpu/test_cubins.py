"""Kernels compiled for real GPUs, which takes none."""

import ast
import gc
import re
import time
import types

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

from benchmarks import workloads
from benchmarks.algebra.workloads import pnmf
from torchkiln.torch_ext import sparse
from torchkiln.torch_ext.runtime.gpu import binaries
from torchkiln.torch_ext.runtime.gpu.interpreter import Interpreter
from torchkiln.torch_ext.runtime.gpu.launchers import Binding
from torchkiln.torch_ext.runtime.gpu.records import Product

from ..generation.test_operators import LAYERS, attention_case
from ..harness import Compiled
from .test_templates import pooling_gradient

pytestmark = [pytest.mark.slow, pytest.mark.long]

H100 = types.SimpleNamespace(processors=132, max_programs=None)


@pytest.fixture(autouse=True)
def _plan_for_an_h100_and_run_nothing(monkeypatch):
    monkeypatch.setattr(Interpreter, "processors", H100.processors)
    monkeypatch.setattr(Interpreter, "load", lambda *_: lambda *arguments: None)


def functions_of(compiled):
    found = {}
    for kernel in (each for compilation in compiled.compilations for each in compilation.plan.gpu_kernels.values()):
        functions = (kernel.finish, kernel.pack, kernel.fused) if isinstance(kernel, Product) else (kernel,)
        found |= {function.name: function for function in functions if function}
    return list(found.values())


def started(function, builder):
    [variant] = Binding(function, H100, function.hints).variants(every=False)
    return builder.start(function, variant)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("name", ["train-cnn", "train-transformer", "pnmf"])
def test_every_kernel_of_a_workload_becomes_a_cubin(name):
    model, args = pnmf(10_000) if name == "pnmf" else workloads.build(name)
    compiled = Compiled(model)
    with torch.set_grad_enabled(name in workloads.TRAINING):
        result = compiled(*(sparse(x) if x.is_sparse_csr else x for x in args))
    if name in workloads.TRAINING:
        result.backward()
    functions = functions_of(compiled)
    assert len(functions) >= 3
    assert set(compiled.fallbacks) <= compiled.left_to_gpu_libraries
    capability = 80 if name == "train-transformer" else 90
    builder = binaries.Builder(capability)
    for kernel in [started(function, builder) for function in functions]:
        assert kernel().asm["cubin"].startswith(b"\x7fELF")
        assert f".target sm_{capability}" in kernel().asm["ptx"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flex_attention_and_its_gradients_fit_a_gpu(dtype, monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    compiled = Compiled(lambda x: flex_attention.flex_attention(x, x, x, lambda s, b, h, i, j: (s + i - j).tanh()))
    compiled(torch.zeros(1, 2, 512, 128, dtype=dtype, requires_grad=True)).sum().backward()
    builder = binaries.Builder(80)
    kernels = [started(function, builder) for function in functions_of(compiled) if function.shapes]
    assert len(kernels) == 4 and all(kernel().metadata.shared <= 99 * 1024 for kernel in kernels)


def test_a_build_does_not_disturb_a_parse_in_the_callers_thread(request):
    compiled = Compiled(lambda x: x.softmax(0))
    compiled(torch.empty(64, 64))
    functions, builder, kernels = functions_of(compiled), binaries.Builder(90), []

    def collected(*_):  # Any finalizer can let other threads run in the middle of a parse.
        if functions:
            kernels.append(started(functions.pop(), builder))
            time.sleep(1)

    source = "x = [y + 1]\n" * gc.get_threshold()[0]
    gc.collect()
    gc.callbacks.append(collected)
    request.addfinalizer(lambda: gc.callbacks.remove(collected))
    assert ast.parse(source).body
    assert kernels and all(kernel().asm["cubin"] for kernel in kernels)


def ptx_of(function, *args, **settings):
    compiled = Compiled(function, **settings)
    compiled(*args)
    return started(functions_of(compiled)[-1], binaries.Builder(90))().asm["ptx"]


def test_memory_is_moved_in_vectors_with_narrow_indices_and_denormals_are_kept():
    ptx = ptx_of(lambda x, bias: (x + bias).softmax(1) / x, torch.empty(4096, 768), torch.empty(768))
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx
    assert not re.search(r"(ld|st)\.global\.b32|(add|mul|div|fma)\S*\.ftz|(mul\.lo|div)\.[su]64", ptx)


def test_symbolic_sizes_that_are_multiples_of_16_get_vectors_too():
    assert "ld.global.v4" in ptx_of(lambda x, y: x * y + 1, torch.empty(4096, 768), torch.empty(768), dynamic=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_convolution_feeds_tensor_cores_by_copies_of_whole_vectors(dtype):
    x = torch.empty(8, 64, 28, 28, dtype=dtype).contiguous(memory_format=torch.channels_last)
    ptx = ptx_of(lambda x, w: F.conv2d(x, w, padding=1).relu(), x, torch.empty(128, 64, 3, 3, dtype=dtype))
    assert "wgmma.mma_async" in ptx and ".tf32" not in ptx
    assert "cp.async.cg" in ptx and "cp.async.ca" not in ptx and "ld.global" not in ptx


@pytest.mark.parametrize("layer", LAYERS[:2])
def test_paged_attention_builds(layer):
    attend, arguments = attention_case([(1, 20), (3, 14), (1, 0), (1, 16), (2, 0)], *layer)
    (compiled := Compiled(attend))(*arguments)
    builder = binaries.Builder(80)
    assert [started(each, builder)().metadata.shared <= 99 * 1024 for each in functions_of(compiled)] == [True] * 2


def test_ptxas_gets_no_packed_integers():
    assert not re.search("[su]16x2", ptx_of(pooling_gradient, torch.empty(2, 2, 6, 6, dtype=torch.bfloat16)))


def test_every_candidate_of_auto_tuning_builds():
    compiled = Compiled(lambda x: x.half().softmax(0).cumsum(1), mode="max-autotune")
    compiled(torch.empty(2048, 1000))
    function = functions_of(compiled)[0]
    variants = Binding(function, H100, function.hints).variants(every=True)
    assert len(variants) >= 3
    assert all(binaries.build(function, variant, 90).asm["cubin"] for variant in variants)
