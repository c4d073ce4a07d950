"""Compiles a formula, checks it against eager in float64, and tells how much work is left in its graphs."""

from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from torchkiln.torch_ext import sparse
from torchkiln.torch_ext.driver import compile_dynamo_graph
from torchkiln.torch_ext.graph.algebra.cost import cost_of, elements
from torchkiln.torch_ext.graph.nodes import is_view
from torchkiln.torch_ext.graph.values import is_plain
from torchkiln.torch_ext.options import parse_options
from torchkiln.torch_ext.sparsity.tensor import SparseMatrix

from ..harness import DEFAULTS


class Compiled(NamedTuple):
    function: object
    compilations: list

    @property
    def nodes(self):
        return [node for each in self.compilations for node in each.module.graph.nodes]

    @property
    def cost(self):
        return cost_of(self.nodes)

    @property
    def largest(self):
        """The most elements of any value that is computed."""
        return max(elements(x) for x in self.nodes if x.op == "call_function" and is_plain(x) and not is_view(x))

    @property
    def formulas(self):
        histories = [history for each in self.compilations for history in (each.joint, each.history) if history]
        return [formula for history in histories for record in history.passes for formula in record.formulas]

    @property
    def fallbacks(self):
        return [
            step.origin.operator for each in self.compilations for step in each.steps if getattr(step, "reason", None)
        ]


def compile_formula(function, dynamic=None, **options):
    compilations = []

    def backend(module, inputs):
        return compile_dynamo_graph(module, inputs, parse_options(DEFAULTS | options), compilations.append)

    return Compiled(torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), compilations)


def random_sparse(rows, columns, density=0.03, dtype=torch.float32):
    return sparse(((torch.rand(rows, columns) < density) * (torch.rand(rows, columns) + 0.5)).to(dtype))


def dense(tensor):
    return tensor.detach().to_dense() if isinstance(tensor, SparseMatrix) else tensor.detach()


def assert_near(actual, expected, tolerance=2e-5):
    """Relative to the largest element, since sums of mixed signs cancel."""
    actual, expected = dense(actual), dense(expected)
    scale = expected.double().abs().nan_to_num(0, 0, 0).max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


def check(run, function, *args, tolerance=2e-5):
    """`run` must agree with `function` on dense doubles, in its results and in the gradients of their squares."""
    wide = [dense(x).double().requires_grad_(x.requires_grad) if x.is_floating_point() else dense(x) for x in args]
    results = [tree_leaves(each) for each in (run(*args), function(*wide))]
    for actual, expected, eager in zip(*results, tree_leaves(function(*map(dense, args))), strict=True):
        assert_near(actual, expected, tolerance)
        assert actual.dtype == eager.dtype
    if any(x.requires_grad for x in args):
        gradients = [
            torch.autograd.grad(
                sum((y**2).sum() for y in outputs),
                [x for x in inputs if x.requires_grad],
                allow_unused=True,
                materialize_grads=True,
            )
            for outputs, inputs in zip(results, (args, wide))
        ]
        for actual, expected in zip(*gradients):
            assert_near(actual, expected, 5 * tolerance)
    return results[0]
