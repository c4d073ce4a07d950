"""Views, and the copies that only move elements. Each is a change of indices and costs nothing once fused."""

import itertools
from collections.abc import Sequence

from ..ir.index import Index, dot, hint, maximum
from ..ir.scalar import Scalar
from ..ir.tensor import Indices, Tensor, dense_strides, unflatten
from .building import broadcast, converted, normalize_dim, replaced
from .registry import Result, Table, aten

lowers = Table()


def reshape(x: Tensor, shape: Indices) -> Tensor:
    if x.shape == tuple(shape):
        return x
    # Dimensions regroup only between the places where both shapes have the same stride.
    old, new = (x.elements, *dense_strides(x.shape)), (x.elements, *dense_strides(shape))
    cuts = [(0, 0), *((i, new.index(old[i])) for i in range(1, x.rank) if old[i] in new), (x.rank, len(shape))]

    def at(indices: Indices) -> Scalar:
        source: list[Index] = []
        for (i, j), (next_i, next_j) in itertools.pairwise(cuts):
            source += unflatten(dot(indices[j:next_j], dense_strides(shape[j:next_j])), x.shape[i:next_i])
        return x.at([0 if size == 1 else index for index, size in zip(source, x.shape)])

    return Tensor(tuple(shape), x.dtype, at)


@lowers(aten.view, aten._unsafe_view, aten.view_copy, aten.squeeze.default, aten.alias, aten.detach, aten.alias_copy)
def view(x: Tensor, out: Result) -> Tensor:
    return reshape(x, out.shape)


@lowers(aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze, aten.unsqueeze_copy)
def squeeze(x: Tensor, dim: object, out: Result) -> Tensor:
    return reshape(x, out.shape)


@lowers(aten.expand, aten.expand_copy)
def expand(x: Tensor, implicit: bool, out: Result) -> Tensor:
    return broadcast(x, out.shape)


@lowers(aten.permute, aten.permute_copy)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [dim % x.rank for dim in dims]
    inverse = [order.index(dim) for dim in range(x.rank)]
    return Tensor(tuple(x.shape[dim] for dim in order), x.dtype, lambda at: x.at([at[dim] for dim in inverse]))


@lowers(aten.transpose.int, aten.transpose_copy.int)
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = normalize_dim(dim0, x.rank), normalize_dim(dim1, x.rank)
    return permute(x, [{first: second, second: first}.get(dim, dim) for dim in range(x.rank)])


@lowers(aten.t, aten.t_copy)
def transpose_matrix(x: Tensor) -> Tensor:
    return transpose(x, 0, -1)


def narrow(x: Tensor, dim: int, start: Index, length: Index, step: Index = 1) -> Tensor:
    shape = tuple(replaced(x.shape, dim, length))
    return Tensor(shape, x.dtype, lambda at: x.at(replaced(at, dim, start + at[dim] * step)))


def slice_start(start: Index | None, size: Index) -> Index:
    return 0 if start is None else maximum(start + size, 0) if hint(start) < 0 else start


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(x: Tensor, dim: int, start: Index | None, end: object, step: Index, out: Result) -> Tensor:
    dim %= x.rank
    return narrow(x, dim, slice_start(start, x.shape[dim]), out.shape[dim], step)


@lowers(aten.select.int, aten.select_copy.int)
def select_(x: Tensor, dim: int, index: Index) -> Tensor:
    dim %= x.rank
    position = index + x.shape[dim] if hint(index) < 0 else index
    return Tensor(x.shape[:dim] + x.shape[dim + 1 :], x.dtype, lambda at: x.at([*at[:dim], position, *at[dim:]]))


@lowers(
    aten.split.Tensor,
    aten.split_with_sizes,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes,
    aten.split_with_sizes_copy,
)
def split(
    x: Tensor, dim: int, out: Sequence[Result], split_size: object = None, split_sizes: object = None
) -> list[Tensor]:
    dim %= x.rank
    parts: list[Tensor] = []
    start: Index = 0
    for part in out:
        parts.append(narrow(x, dim, start, part.shape[dim]))
        start += part.shape[dim]
    return parts


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Tensor, dim: int, out: Sequence[Result]) -> list[Tensor]:
    return [select_(x, dim, index) for index in range(len(out))]


@lowers(aten.diagonal.default, aten.diagonal_copy)
def diagonal(x: Tensor, offset: Index, dim1: int, dim2: int, out: Result) -> Tensor:
    shifts = {dim1 % x.rank: maximum(-offset, 0), dim2 % x.rank: maximum(offset, 0)}

    def at(indices: Indices) -> Scalar:
        others = iter(indices)
        return x.at([indices[-1] + shifts[dim] if dim in shifts else next(others) for dim in range(x.rank)])

    return Tensor(out.shape, x.dtype, at)


@lowers(aten.unfold, aten.unfold_copy)
def unfold(x: Tensor, dimension: int, step: Index, out: Result) -> Tensor:
    if x.rank == 0:
        return reshape(x, out.shape)
    dim = dimension % x.rank
    return Tensor(out.shape, x.dtype, lambda at: x.at(replaced(at[:-1], dim, at[dim] * step + at[-1])))


@lowers(aten.clone, aten.lift_fresh_copy, aten._to_copy)
def clone(x: Tensor, out: Result) -> Tensor:
    return converted(x, out.dtype)


@lowers(aten.copy)
def copy(x: Tensor, src: Tensor) -> Tensor:
    # Assignment lets the source have extra leading dimensions of size 1.
    return broadcast(converted(reshape(src, src.shape[max(src.rank - x.rank, 0) :]), x.dtype), x.shape)


@lowers(aten.flip)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.rank else ():
        x = narrow(x, dim % x.rank, x.shape[dim] - 1, x.shape[dim], step=-1)
    return x


@lowers(aten.repeat)
def repeat(x: Tensor, repeats: object, out: Result) -> Tensor:
    return Tensor(out.shape, x.dtype, lambda at: x.at([i % n for i, n in zip(at[len(at) - x.rank :], x.shape)]))
