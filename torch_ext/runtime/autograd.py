"""Calls compiled graphs as Dynamo and autograd expect, from plain data.

AOTAutograd has wrappers for this, but only tracing makes them, and they cost as much as a small model does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..torch_compat import dynamic_marker, forget_view, is_any_autocast_enabled, is_tensor_view, without_autocast
from .runner import Runner

Unused: TypeAlias = frozenset[int]  # Among a backward graph's tangents: those of results that the loss does not use.
Backward: TypeAlias = Callable[[Unused, list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class Training:
    """The forward graph returns its results, tensors and sizes. The backward one takes sizes, tensors and tangents."""

    results: int
    tensors: int
    tangents: list[tuple[int, list[int]]]  # Each one's result, and its dimensions from the outermost in.
    constant: list[int]  # Results that are tensors, and take no gradient.
    views: list[int]  # Results that would refuse a write, if autograd knew that they are views.
    saved_views: list[int]  # Among the tensors. A view would keep its base alive, and that may be a result.
    detached: list[int]  # Inputs that get no gradient, and whose own graph must not be run for it.


@dataclass(frozen=True)
class Convention:
    written: list[int]  # Positions among the inputs.
    dynamic_dims: list[tuple[int, list[int]]]  # By result.
    has_modes: bool  # Whether it is called with gradients or autocast on.
    training: Training | None


def with_convention(convention: Convention, forward: Runner, backward: Backward | None) -> Runner:
    run: Runner
    if convention.training and backward:
        run = _Differentiable(convention.training, forward, backward).run
    else:
        run = _without_modes(forward) if convention.has_modes else forward
    if not convention.written and not convention.dynamic_dims:
        return run
    dynamic_dims = [(position, set(dims)) for position, dims in convention.dynamic_dims]

    def run_and_mark(inputs: list[Any]) -> list[Any]:
        increment_version([inputs[position] for position in convention.written])
        results = run(inputs)
        for position, dims in dynamic_dims:
            dynamic_marker()(results[position], dims)
        return results

    return run_and_mark


def _without_modes(run: Runner) -> Runner:
    """The graph has the casts that autocast made, so what it leaves to ATen must get no more."""

    def run_plainly(inputs: list[Any]) -> list[Any]:
        with torch.no_grad(), without_autocast():
            return run(inputs)

    return run_plainly


class _Differentiable:
    def __init__(self, training: Training, forward: Runner, backward: Backward) -> None:
        self.training, self.forward, self.backward = training, forward, backward
        self.differentiate = torch.compiler.disable(self._differentiate)  # A compiled function may call `backward`.

    def run(self, inputs: list[Any]) -> list[Any]:
        for position in self.training.detached:
            inputs[position] = inputs[position].detach()
        with torch.enable_grad():  # The graph may switch gradients on by itself.
            return CompiledFunction.apply(self, *inputs)

    def compute(self, context: Any, inputs: list[Any]) -> tuple[Any, ...]:
        training = self.training
        outputs = (_without_modes(self.forward) if is_any_autocast_enabled() else self.forward)(inputs)
        end = training.results + training.tensors
        results, tensors, context.sizes = outputs[: training.results], outputs[training.results : end], outputs[end:]
        for position in training.saved_views:
            if is_tensor_view(tensors[position]):
                tensors[position] = tensors[position].detach()
        for position in training.views:
            results[position] = forget_view(results[position], results[position].shape)
        context.save_for_backward(*tensors)
        context.mark_non_differentiable(*[results[position] for position in training.constant])
        context.set_materialize_grads(False)
        context.layouts = [((x := results[position]).shape, x.dtype, x.device) for position, _ in training.tangents]
        return tuple(results)

    def _differentiate(self, context: Any, gradients: Sequence[Tensor | None]) -> Sequence[Any]:
        if all(each is None for each in gradients):
            return [None] * (len(context.needs_input_grad) - 1)
        inputs, unused = [*context.sizes, *context.saved_tensors], list[int]()
        context.maybe_clear_saved_tensors()  # Each is then freed after its last use.
        for number, (position, order) in enumerate(self.training.tangents):
            if (tangent := gradients[position]) is None:
                shape, dtype, device = context.layouts[number]
                tangent = torch.empty_permuted(shape, order, dtype=dtype, device=device).zero_()
                unused.append(number)
            inputs.append(_laid_out(tangent if tangent.layout == torch.strided else tangent.to_dense(), order))

        def run(values: list[Any]) -> Any:
            return self.backward(frozenset(unused), values)

        if torch.is_grad_enabled():
            return _FirstDerivative.apply(_without_modes(run), torch.empty(0, requires_grad=True), *inputs)
        return (_without_modes(run) if is_any_autocast_enabled() else run)(inputs)


def _laid_out(tensor: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Differentiable, *inputs: Any) -> tuple[Any, ...]:
        ctx.graphs = graphs
        return graphs.compute(ctx, list(inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
        return None, *ctx.graphs.differentiate(ctx, gradients)


class _FirstDerivative(torch.autograd.Function):
    """Under `create_graph`, a gradient with no history would give a second derivative of zero."""

    @staticmethod
    def forward(ctx: Any, run: Runner, anchor: Tensor, *inputs: Any) -> tuple[Any, ...]:
        return tuple(run(list(inputs)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("torch.compile does not support double backward. Run this part of the model in eager.")
