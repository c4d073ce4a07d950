"""The functions of our own that a plan calls between kernels. Stored plans name them, so their arguments are a format.

A body is the runner of another plan. It takes what changes from call to call, and then its `operands`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

Body: TypeAlias = Callable[[list[Any]], list[Any]]
Values: TypeAlias = Sequence[Any]


def cond(condition: Any, if_true: Body, true_operands: Values, if_false: Body, false_operands: Values) -> Values:
    return if_true([*true_operands]) if condition else if_false([*false_operands])


def while_loop(test: Body, test_operands: Values, body: Body, operands: Values, start: Values, stacks: bool) -> Values:
    """With `stacks`, the results hold every round's values, which the backward pass needs."""
    carried, rounds = start, list[Values]()
    while test([*carried, *test_operands])[0]:
        carried = body([*carried, *operands])
        rounds += [carried] * stacks
    if stacks:
        return [torch.stack(each) if torch.is_tensor(each[0]) else each[-1] for each in zip(*rounds or [start])]
    return [each.clone() if torch.is_tensor(each) else each for each in start] if carried is start else carried


def scan(body: Body, operands: Values, start: Values, sequences: Sequence[Tensor]) -> Values:
    """The last carried values, and then the body's other results, stacked. `map` is a scan that carries nothing."""
    carried, length = start, len(sequences[0])
    stacked: list[Any] = []
    for step, slices in enumerate(zip(*sequences)):
        results = body([*carried, *slices, *operands])
        carried, results = results[: len(start)], results[len(start) :]
        stacked = stacked or [None if each is None else each.new_empty(length, *each.shape) for each in results]
        for whole, result in zip(stacked, results):
            if whole is not None:
                whole[step] = result
    return [*carried, *stacked]


def call_mutable(
    operator: Any, bases: Sequence[Tensor], copied: Sequence[int], views: Mapping[str, Any], others: Mapping[str, Any]
) -> Values:
    """A custom operator that writes to views of `bases`, or of copies of those. Its results, and then the bases."""
    bases = list(bases)
    for position in copied:
        base = bases[position]
        bases[position] = base.new_empty_strided(base.shape, base.stride()).copy_(base)
    results = operator(**others, **{name: _view(each, bases) for name, each in views.items()})
    return [*(results if isinstance(results, tuple) else [results]), *bases]


def _view(view: Any, bases: Sequence[Tensor]) -> Any:
    match view:
        case {"base": base, "size": size, "stride": stride, "storage_offset": offset}:
            return bases[base].as_strided(size, stride, bases[base].storage_offset() + offset)  # Traced at offset 0.
        case {"base": base, "slice_dim": dim, "slice_start": start, "slice_end": end}:
            return torch.ops.aten.slice.Tensor(bases[base], dim, start, end)
        case {"base": base}:
            return bases[base]
    return view and [_view(each, bases) for each in view]


CONTROL_FLOW = (cond, while_loop, scan)
BY_NAME: Mapping[str, Callable[..., Values]] = {each.__name__: each for each in (*CONTROL_FLOW, call_mutable)}
