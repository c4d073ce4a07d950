"""Recognizes the matrix products whose whole kernel is one call to cuBLAS."""

from typing import NamedTuple

from ..ir.contraction import TileElement
from ..ir.index import Index, is_size
from ..ir.scalar import Load, summands
from ..ir.tensor import Buffer
from ..planning.operands import start_and_strides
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
    found = start_and_strides(offset, tile)
    return Strided(buffer, *found) if found and is_size(found[0]) else None
