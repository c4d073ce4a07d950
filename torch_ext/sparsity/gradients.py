"""A compiled graph is traced to take a sparse gradient for a sparse result, whatever gradient it then gets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .rules import at_entries
from .tensor import SparseMatrix


class _KeepPattern(torch.autograd.Function):
    """Away from its entries a result is zero whatever the inputs are, so its gradient there counts for nothing."""

    @staticmethod
    def forward(ctx: Any, *results: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.patterns = [each.detach() if isinstance(each, SparseMatrix) else None for each in results]
        return tuple(each.detach() for each in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        def masked(like: SparseMatrix, gradient: Tensor | None) -> Tensor:
            return like.holding(torch.zeros_like(like.stored) if gradient is None else at_entries(gradient, like))

        return tuple(each if like is None else masked(like, each) for like, each in zip(ctx.patterns, gradients))


def with_sparse_gradients(module: GraphModule, compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
    examples = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    if not any(isinstance(each, SparseMatrix) and each.requires_grad for each in examples):
        return compiled

    def run(*args: Any) -> list[Any]:
        results = list(compiled(*args))
        places = [place for place, each in enumerate(results) if getattr(each, "grad_fn", None)]
        for place, result in zip(places, _KeepPattern.apply(*(results[place] for place in places)) if places else ()):
            results[place] = result
        return results

    return run
