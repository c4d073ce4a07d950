"""Tensors put together from parts: concatenation and writes through a view."""

from collections.abc import Sequence

from ..ir.index import Index, hint, maximum
from ..ir.scalar import Scalar, both, select, within
from ..ir.tensor import Buffer, Indices, Tensor, stage_of
from .building import broadcast, converted, filled, keep, read_where, replaced
from .registry import Result, Table, aten
from .views import narrow, reshape, slice_start

lowers = Table()
Place = tuple[Tensor, int, Index, Index]  # A part, and the dimension, start and step at which it goes.
_SMALL_SHARE, _FEW_ELEMENTS = 4, 1024


@lowers(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int, out: Result) -> Tensor:
    """Each part is a stage of its own, so whatever computes it writes straight into place."""
    dim %= len(out.shape)
    result = Buffer(out.shape, out.dtype)
    start: Index = 0
    for part in tensors:
        if 0 not in part.shape:
            stage = stage_of(converted(part, out.dtype))
            stage.indices = tuple(replaced(stage.indices, dim, stage.indices[dim] + start))
            result.stages.append(stage)
            start += part.shape[dim]
    return result.read()


@lowers(aten.stack)
def stack(tensors: Sequence[Tensor], dim: int, out: Result) -> Tensor:
    dim %= len(out.shape)
    return cat([reshape(part, replaced(out.shape, dim, 1)) for part in tensors], dim, out)


@lowers(aten.roll)
def roll(x: Tensor, shifts: Sequence[Index], dims: Sequence[int], out: Result) -> Tensor:
    if not dims or not x.rank:
        return reshape(roll(reshape(x, [x.elements]), shifts, [0], Result((x.elements,), x.dtype)), x.shape)
    for shift, dim in zip(shifts, (dim % x.rank for dim in dims)):
        moved = shift % x.shape[dim]
        kept = x.shape[dim] - moved
        x = cat([narrow(x, dim, kept, moved), narrow(x, dim, 0, kept)], dim, out)
    return x


def _overlay(x: Tensor, part: Tensor, dim: int, start: Index, step: Index) -> Tensor:
    part = converted(part, x.dtype)

    def at(indices: Indices) -> Scalar:
        distance = indices[dim] - start
        mask = both(within(distance, part.shape[dim] * step), within(distance % step, 1))
        return read_where(mask, part.at(replaced(indices, dim, distance // step)), x.at(indices))

    return Tensor(x.shape, x.dtype, at)


def _assigned(x: Tensor, part: Tensor, dim: int, start: Index, step: Index) -> Tensor:
    """A small part is written over a copy, which the planner can often spare. Any other is fused as a choice."""
    if hint(part.shape[dim]) * _SMALL_SHARE > hint(x.shape[dim]) or hint(x.elements) < _FEW_ELEMENTS:
        return _overlay(x, part, dim, start, step)
    stage = stage_of(keep(converted(part, x.dtype)))  # It may read the very elements that it replaces.
    stage.indices, stage.overwrites = tuple(replaced(stage.indices, dim, start + stage.indices[dim] * step)), True
    return Buffer(x.shape, x.dtype, [stage_of(x), stage]).read()


def _slice_place(x: Tensor, src: Tensor, dim: int, start: Index | None, step: Index) -> Place:
    dim %= x.rank
    return broadcast(src, replaced(x.shape, dim, src.shape[dim])), dim, slice_start(start, x.shape[dim]), step


def _select_place(x: Tensor, src: Tensor, dim: int, index: Index) -> Place:
    dim %= x.rank
    return reshape(src, replaced(x.shape, dim, 1)), dim, index + x.shape[dim] if hint(index) < 0 else index, 1


@lowers(aten.slice_scatter)
def slice_scatter(x: Tensor, src: Tensor, dim: int, start: Index | None, end: object, step: Index) -> Tensor:
    return _assigned(x, *_slice_place(x, src, dim, start, step))


@lowers(aten.select_scatter)
def select_scatter(x: Tensor, src: Tensor, dim: int, index: Index) -> Tensor:
    return _assigned(x, *_select_place(x, src, dim, index))


@lowers(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, src: Tensor, offset: Index, dim1: int, dim2: int) -> Tensor:
    first, second, values = dim1 % x.rank, dim2 % x.rank, converted(src, x.dtype)

    def at(indices: Indices) -> Scalar:
        others = [index for dim, index in enumerate(indices) if dim not in (first, second)]
        on_diagonal = within(indices[second] - indices[first] - offset, 1)
        return read_where(on_diagonal, values.at([*others, indices[first] - maximum(-offset, 0)]), x.at(indices))

    return Tensor(x.shape, x.dtype, at)


@lowers(aten.slice_backward)
def slice_backward(
    grad_output: Tensor, input_sizes: Indices, dim: int, start: Index, end: object, step: Index, out: Result
) -> Tensor:
    zeros = filled(out.shape, 0, out.dtype)
    return _overlay(zeros, *_slice_place(zeros, grad_output, dim, start, step))


@lowers(aten.select_backward)
def select_backward(grad_output: Tensor, input_sizes: Indices, dim: int, index: Index, out: Result) -> Tensor:
    zeros = filled(out.shape, 0, out.dtype)
    return _overlay(zeros, *_select_place(zeros, grad_output, dim, index))


def _triangle(x: Tensor, side: int, diagonal: Index) -> Tensor:
    reach = x.shape[-1] + x.shape[-2] + maximum(diagonal, -diagonal)
    return Tensor(x.shape, x.dtype, lambda at: select(within(side * (at[-1] - at[-2] - diagonal), reach), x.at(at), 0))


@lowers(aten.triu)
def upper_triangle(x: Tensor, diagonal: Index) -> Tensor:
    return _triangle(x, 1, diagonal)


@lowers(aten.tril)
def lower_triangle(x: Tensor, diagonal: Index) -> Tensor:
    return _triangle(x, -1, diagonal)
