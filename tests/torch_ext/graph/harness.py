"""Traces a function, optimizes the graph, and holds the result against eager."""

import operator
from collections import Counter
from dataclasses import dataclass

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from torchkiln.torch_ext.graph.pipeline import PASS_NAMES, optimize

from ..tensors import address_of, aliasing_of, assert_same, duplicate, layout_of

aten = torch.ops.aten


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
    assert aliasing_of(observed[0]) == aliasing_of(observed[1])
    constants = {address_of(x) for x in (*module.buffers(), *vars(module).values()) if isinstance(x, torch.Tensor)}
    assert not constants & {address_of(x) for x in observed[0] if isinstance(x, torch.Tensor)}


class _MetaChecker(torch.fx.Interpreter):
    """Checks that each node's fake value still describes what the node computes."""

    def run_node(self, node):
        result, value = super().run_node(node), node.meta.get("val")
        is_dense = isinstance(result, torch.Tensor) and result.layout == torch.strided
        if is_dense and node.op == "call_function" and all(type(size) is int for size in value.shape):
            assert (value.dtype, value.shape, layout_of(value)) == (result.dtype, result.shape, layout_of(result))
        return result
