"""Reads at indices that come from data."""

from collections.abc import Callable, Sequence

from ..ir.index import Index
from ..ir.tensor import Indices, Shape, Tensor
from .building import common_shape, lookup, normalize_dim, replaced
from .registry import Result, Table, aten
from .views import reshape

lowers = Table()


@lowers(aten.embedding)
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: object, scale_grad_by_freq: object, sparse: object, out: Result
) -> Tensor:
    row = lookup(indices, weight.shape[0])
    return Tensor(out.shape, out.dtype, lambda at: weight.at([row(at[:-1]), at[-1]]))


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else reshape(x, (1,))


@lowers(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: object, out: Result) -> Tensor:
    x, index, dim = at_least_1d(x), at_least_1d(index), normalize_dim(dim, x.rank)
    position = lookup(index, x.shape[dim])
    return reshape(Tensor(index.shape, x.dtype, lambda at: x.at(replaced(at, dim, position(at)))), out.shape)


@lowers(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor, out: Result) -> Tensor:
    x, index, dim = at_least_1d(x), at_least_1d(index), normalize_dim(dim, x.rank)
    position = lookup(index, x.shape[dim])
    shape = tuple(replaced(x.shape, dim, index.shape[0]))
    return reshape(Tensor(shape, x.dtype, lambda at: x.at(replaced(at, dim, position([at[dim]])))), out.shape)


def advanced_indexing(
    shape: Shape, indices: Sequence[Tensor | None], is_trusted: bool = False
) -> tuple[Shape, range, Callable[[Indices], list[Index]]]:
    """For `x[indices]`: its shape, the dimensions that the index tensors span, and where each element is in `x`."""
    tensors = {dim: index for dim, index in enumerate(indices) if index is not None}
    positions = {dim: lookup(index, shape[dim], True, is_trusted) for dim, index in tensors.items()}
    block = common_shape(list(tensors.values()))
    adjacent = max(tensors) - min(tensors) + 1 == len(tensors)
    start = min(tensors) if adjacent else 0
    end = start + len(block)
    others = [size for dim, size in enumerate(shape) if dim not in tensors]

    def source(at: Indices) -> list[Index]:
        rest = iter([*at[:start], *at[end:]])

        def position(dim: int) -> Index:
            sizes = tensors[dim].shape
            return positions[dim]([0 if size == 1 else i for i, size in zip(at[end - len(sizes) : end], sizes)])

        return [position(dim) if dim in tensors else next(rest) for dim in range(len(shape))]

    return (*others[:start], *block, *others[start:]), range(start, end), source


@lowers(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None], is_trusted: bool = False) -> Tensor:
    shape, _, source = advanced_indexing(x.shape, indices, is_trusted)
    return Tensor(shape, x.dtype, lambda at: x.at(source(at)))


@lowers(aten._unsafe_index.Tensor)
def trusted_index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """Torch's decompositions use this for indices of their own making."""
    return index(x, indices, is_trusted=True)
