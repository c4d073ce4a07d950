"""Runs a function through the whole compiler and holds everything that a caller can see against eager."""

import traceback
from pathlib import Path

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves

from torchkiln.torch_ext import Report
from torchkiln.torch_ext.capture.breaks import Breaks
from torchkiln.torch_ext.driver import compile_dynamo_graph
from torchkiln.torch_ext.options import parse_options
from torchkiln.torch_ext.report.summary import summarize

from .tensors import aliasing_of, assert_same, duplicate

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
DEFAULTS = {}  # Options. The Triton target's tests set one here, and repeat tests that were written for C++.


def use_target(target):
    DEFAULTS.update({"target": target} if target else {})


class Compiled:
    """`torch.compile` with the kiln backend, keeping each compilation to look at."""

    def __init__(self, function, dynamic=False, fullgraph=True, **options):
        self.compilations, self.breaks = [], Breaks()
        checked = parse_options(DEFAULTS | options)

        def backend(module, inputs):
            return compile_dynamo_graph(module, inputs, checked, self.compilations.append, self.breaks.note)

        self.function = function
        self.compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph)

    def __call__(self, *args, **kwargs):
        return self.compiled(*args, **kwargs)

    @property
    def report(self):
        return Report(list(map(summarize, self.compilations)))

    @property
    def fallbacks(self):
        return sorted({fallback.operator.split(".")[1] for fallback in self.report.fallbacks})

    @property
    def left_to_gpu_libraries(self):
        return {each.operator.split(".")[1] for each in self.report.fallbacks if each.reason.startswith("on a GPU")}

    def check(self, *args, exact=False):
        """Values, dtypes, strides, aliasing, writes to inputs, and gradients where an input wants them."""
        actual, expected = (observe(program, args, self.function) for program in (self.compiled, self.function))
        for mine, theirs in zip(actual, expected, strict=True):
            assert_close(mine, theirs, exact)
        results = len(tree_leaves(args)) + actual.outputs
        assert aliasing_of(actual[:results]) == aliasing_of(expected[:results])
        return self


class Observed(list):
    outputs = 0


def observe(program, args, model):
    inputs = [duplicate(x) for x in args]
    torch.manual_seed(0)
    outputs = tree_leaves(program(*inputs))
    seen = Observed([*outputs, *inputs])
    seen.outputs = len(outputs)
    if roots := [y for y in outputs if getattr(y, "requires_grad", False)]:
        weights = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
        leaves = [x for x in (*inputs, *weights) if getattr(x, "requires_grad", False)]
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(y.shape, generator=generator).to(y) for y in roots]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
        seen += [gradient.contiguous() + 0 for gradient in gradients]  # Eager promises neither strides nor signs here.
    return seen


def assert_close(actual, expected, exact=False):
    """Within a share of the largest finite element, since sums cancel."""
    tolerance = 0 if exact else TOLERANCES.get(getattr(expected, "dtype", None), 0)
    scale = 0
    if tolerance and expected.numel():
        scale = min(expected.detach().nan_to_num(0, 0, 0).abs().max().item(), 1e4)
    assert_same(actual, expected, tolerance, tolerance * max(scale, 1e-2 * bool(tolerance)))


def check(function, *args, exact=False, fallbacks=(), **settings):
    """Also asserts that just the operators named in `fallbacks` are left to ATen."""
    compiled = Compiled(function, **settings).check(*args, exact=exact)
    assert not compiled.breaks
    left = [name for name in compiled.fallbacks if name not in compiled.left_to_gpu_libraries]
    assert left == sorted(set(fallbacks) - compiled.left_to_gpu_libraries), compiled.report
    return compiled


def trainable(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def is_refusal_to_trace(error):
    """Whether Dynamo or AOTAutograd raised it while tracing, and none of the compiler's stages had the graph."""
    cause = getattr(error, "inner_exception", error)
    files = [Path(frame.filename) for frame in traceback.extract_tb(cause.__traceback__)]
    ours = [file.name for file in files if "torch_ext" in file.parts and "tests" not in file.parts]
    way_in = ["backend.py", "backend.py", "driver.py", "tracing.py", "torch_compat.py"]
    return isinstance(error, TorchDynamoException) and ours in ([], way_in, way_in[2:])
