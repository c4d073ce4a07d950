"""Traces a function, optimizes the graph, and holds the result against eager."""

import operator
from collections import Counter
from dataclasses import dataclass

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from torchkiln.torch_ext.graph.pipeline import PASS_NAMES, optimize

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")


def floats(*shape, dtype=torch.float32):
    """Random numbers that start with those which break careless algebra."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + sum(shape)))
    special = torch.tensor([-0.0, 0.0, INF, -INF, NAN, 1e30, -1e-30])[: values.numel() // 2]
    values.view(-1)[: len(special)] = special
    return values.to(dtype)


def finite(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def integers(*shape, dtype=torch.int64):
    values = torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    values.view(-1)[:2] = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max])
    return values


@dataclass
class Outcome:
    module: GraphModule
    rewrites: Counter

    @property
    def calls(self):
        nodes = (node for node in self.module.graph.nodes if node.op == "call_function")
        return [node.target.__name__.split(".")[0] for node in nodes]


def trace(function, *args, symbolic=False):
    module = make_fx(function, tracing_mode="symbolic" if symbolic else "fake")(*map(duplicate, args))
    # As in AOTAutograd's graphs: no unused pieces, and an input keeps its name when it is written to.
    for node in list(module.graph.nodes):
        if node.target is aten.copy_.default:
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        elif node.target is operator.getitem and not node.users:
            module.graph.erase_node(node)
    return module


def run_passes(module, only=None):
    records = optimize(module, [name for name in PASS_NAMES if only and name not in only.split()])
    module.recompile()
    return Outcome(module, sum((Counter(record.rewrites) for record in records), Counter()))


def check(function, *args, only=None, symbolic=False, tolerance=0.0):
    """Run the passes named in `only`, or all, and compare values, layouts, aliasing and writes with eager."""
    outcome = run_passes(trace(function, *args, symbolic=symbolic), only)
    compare(outcome.module, function, args, tolerance)
    if not symbolic:
        _MetaChecker(outcome.module).run(*map(duplicate, args))
    return outcome


def compare(module, function, args, tolerance=0.0):
    observed = []
    for program in (module, function):
        inputs = [duplicate(x) for x in args]
        torch.manual_seed(0)
        outputs = program(*inputs)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        observed.append([*outputs, *inputs])
    for actual, expected in zip(*observed, strict=True):
        assert_same(actual, expected, tolerance)
    assert _aliasing(observed[0]) == _aliasing(observed[1])
    constants = {_address(x) for x in (*module.buffers(), *vars(module).values()) if isinstance(x, torch.Tensor)}
    assert not constants & {_address(x) for x in observed[0] if isinstance(x, torch.Tensor)}


def assert_same(actual, expected, tolerance=0.0):
    if not isinstance(expected, torch.Tensor):
        assert actual == expected
        return
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0, equal_nan=True)
    if expected.layout == torch.strided:
        assert _layout(actual) == _layout(expected)
        if expected.is_floating_point():
            assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def duplicate(x):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
        return x
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _layout(x):
    return x.numel() and ([stride for size, stride in zip(x.shape, x.stride()) if size > 1], x.storage_offset())


def _address(x):
    return x.untyped_storage().data_ptr()


def _aliasing(values):
    tensors = [x for x in values if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.numel()]
    return [[(a is b, _address(a) == _address(b)) for b in tensors] for a in tensors]


class _MetaChecker(torch.fx.Interpreter):
    """Checks that each node's fake value still describes what the node computes."""

    def run_node(self, node):
        result, value = super().run_node(node), node.meta.get("val")
        is_dense = isinstance(result, torch.Tensor) and result.layout == torch.strided
        if is_dense and node.op == "call_function" and all(type(size) is int for size in value.shape):
            assert (value.dtype, value.shape, _layout(value)) == (result.dtype, result.shape, _layout(result))
        return result
