"""Recognizes the matrix products whose whole kernel is one call to cuBLAS."""

from typing import NamedTuple

from ..ir.contraction import TileElement
from ..ir.index import Axis, Index, hint, is_size, stride_of
from ..ir.scalar import Load, summands
from ..ir.tensor import Buffer
from .ir import Kernel, Store, flatten


class Strided(NamedTuple):
    buffer: Buffer
    start: Index
    strides: tuple[Index, ...]  # Along the batch, the rows and the columns.


class LibraryForm(NamedTuple):
    result: Strided
    bias: Strided | None


def library_form(kernel: Kernel) -> LibraryForm | None:
    assert kernel.routine is not None
    tile, dtype = kernel.routine.tile, kernel.routine.contraction.dtype
    stores = [each for each in flatten(kernel.body) if isinstance(each, Store)]
    if len(stores) != 1 or kernel.may_fault:
        return None
    [store] = stores
    result = strided(store.buffer, store.offset, tile)
    if result is None or result.buffer.dtype != dtype:
        return None
    match sorted(summands(store.value, dtype), key=lambda term: isinstance(term, Load)):
        case [TileElement()]:
            return LibraryForm(result, None)
        case [TileElement(), Load() as load] if not load.inputs and load.buffer.dtype == dtype and tile[0] == 0:
            bias = strided(load.buffer, load.offset, tile)
            if bias and bias.strides[1] == 0 and bias.strides[2] in (0, 1):
                return LibraryForm(result, bias)
    return None


def strided(buffer: Buffer, offset: Index, tile: tuple[Index, ...]) -> Strided | None:
    strides: list[Index] = []
    for index in tile:
        stride = stride_of(offset, index) if isinstance(index, Axis) else 0
        if stride is None or not is_size(stride) or hint(stride) < 0:
            return None
        strides.append(stride)
        offset -= index * stride
    return Strided(buffer, offset, tuple(strides)) if is_size(offset) else None
