"""Padding with a constant, a reflection or the edge, and the gradients of the last two."""

from collections.abc import Callable, Sequence
from typing import Any

from ..ir.index import Index, maximum, minimum
from ..ir.scalar import Scalar, cast
from ..ir.tensor import Indices, Tensor
from .assembly import cat
from .building import filled, number, read_padded
from .registry import Result, Table, aten
from .scatter import scattered
from .views import narrow

lowers = Table()


@lowers(aten.constant_pad_nd)
def constant_pad(x: Tensor, pad: Sequence[Index], value: Any, out: Result) -> Tensor:
    before = dict(zip(reversed(range(x.rank)), pad[::2]))
    padding = cast(number(value, x.dtype), x.dtype)

    def at(indices: Indices) -> Scalar:
        return read_padded(x, [index - before.get(dim, 0) for dim, index in enumerate(indices)], padding, list(before))

    return Tensor(out.shape, x.dtype, at)


def _reflected(index: Index, last: Index) -> Index:
    return minimum(maximum(index, -index), 2 * last - index)


def _clamped(index: Index, last: Index) -> Index:
    return minimum(maximum(index, 0), last)


def _register(kind: str, fold_back: Callable[[Index, Index], Index]) -> None:
    @lowers(*(getattr(aten, f"{kind}_pad{rank}d{suffix}") for rank in (1, 2, 3) for suffix in ("", "_backward")))
    def pad(x: Tensor, padding: Sequence[Index], out: Result, grad_output: Tensor | None = None) -> Tensor:
        before = dict(zip(reversed(range(x.rank)), padding[::2]))

        def source(at: Indices) -> Indices:
            return [fold_back(i - before[dim], x.shape[dim] - 1) if dim in before else i for dim, i in enumerate(at)]

        if grad_output is not None:
            return scattered(filled(x.shape, 0, x.dtype), grad_output, before, source, "add")
        padded = Tensor(out.shape, x.dtype, lambda at: x.at(source(at)))
        if not all(isinstance(margin, int) and margin >= 0 for margin in padding[:2]):
            return padded
        # Apart from its margins, a row is read in whole vectors.
        left, right, last = *padding[:2], x.rank - 1
        middle = Tensor((*out.shape[:-1], x.shape[-1]), x.dtype, lambda at: x.at([*source(at)[:-1], at[-1]]))
        return cat([narrow(padded, last, 0, left), middle, narrow(padded, last, left + x.shape[-1], right)], last, out)


_register("reflection", _reflected)
_register("replication", _clamped)
