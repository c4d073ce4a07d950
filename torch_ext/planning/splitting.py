"""Splits long reductions in two: partial results over chunks, then their total.

That gives threads work where there are few results, keeps a column sum's reads together, and bounds the rounding error.
The chunks do not depend on the number of threads, so neither does the result.
"""

import torch

from ..ir.index import Axis, Index, axes_of, ceil_divide, dot, hint, is_size, minimum, product
from ..ir.scalar import Load, cast
from ..ir.tensor import Buffer, Mode, dense_strides
from ..targets import Target
from .layout import heaviest_first, typical_stride
from .nest import Nest, refine, spread

ROW_CHUNK = 4096  # Terms that lie side by side: they spread over the lanes of several accumulators.
COLUMN_CHUNK = 64  # Terms that lie apart: they all go through one lane.
_COLUMNS_TO_A_PROGRAM = 32
_MIN_GPU_CHUNKS = 4


def split_reduction(nest: Nest, target: Target) -> list[Nest]:
    if nest.mode is not Mode.REDUCE or not all(is_size(axis.extent) for axis in nest.inner):
        return [nest]
    if len(nest.inner) > 1 or (nest.inner and not target.runs_blocks):
        nest = _recut_inner_axes(nest)
    by_columns = _reduces_columns(nest)
    terms = product(axis.extent for axis in nest.inner)
    if target.runs_blocks:
        return _split_for_gpu(nest, hint(terms), by_columns, target)
    chunk = COLUMN_CHUNK if by_columns else ROW_CHUNK
    may_drift = not isinstance(terms, int) and nest.combine == "add" and nest.value.dtype.is_floating_point
    if hint(terms) <= 2 * chunk and not may_drift:
        return [nest]
    partial, total = _split(nest, chunk, by_columns)
    if hint(total.inner[0].extent) > 2 * chunk:
        return [partial, *split_reduction(total, target)]
    if total.value.dtype == torch.float32 and nest.combine == "add" and not by_columns:
        total = total.rewritten({})
        total.value = cast(total.value, torch.float64)
    return [partial, total]


def _split_for_gpu(nest: Nest, terms: int, by_columns: bool, target: Target) -> list[Nest]:
    """A program sums in thousands of lanes, which is accurate enough. So only processors left idle call for chunks."""
    programs = ceil_divide(hint(nest.position.extent), _COLUMNS_TO_A_PROGRAM if by_columns else 1)
    chunks = min(2 * target.workers // max(hint(programs), 1), terms // (2 * COLUMN_CHUNK if by_columns else ROW_CHUNK))
    if chunks < _MIN_GPU_CHUNKS:
        return [nest]
    return list(_split(nest, 1 << ((terms - 1) // chunks).bit_length(), by_columns))


def _recut_inner_axes(nest: Nest) -> Nest:
    """Chooses reduced axes that leave no division in the indices. Once they are cut into chunks, it is too late."""
    flat = Axis(product(axis.extent for axis in nest.inner))
    footprint = nest.footprint.bind(spread(flat, nest.inner))
    axes, position = refine(flat, footprint.indices, footprint.addresses)
    return nest.rewritten(spread(position, nest.inner), inner=axes)


def _reduces_columns(nest: Nest) -> bool:
    offsets = [offset for offset in heaviest_first(nest.value) if nest.inner[-1] in axes_of(offset)]
    if not nest.axes or not offsets:
        return False
    return 0 < typical_stride(offsets[0], nest.axes[-1]) < typical_stride(offsets[0], nest.inner[-1])


def _split(nest: Nest, chunk: int, by_columns: bool) -> tuple[Nest, Nest]:
    outer = list(nest.inner)
    kept: list[Axis] = []
    while len(outer) > 1 and isinstance(outer[-1].extent, int) and outer[-1].extent <= chunk:
        chunk //= outer[-1].extent
        kept.insert(0, outer.pop())
    divided = outer.pop()
    number = Axis(ceil_divide(divided.extent, chunk))
    within = Axis(minimum(divided.extent - number * chunk, chunk))
    pieces = (*outer, number)

    axes = (*pieces, *nest.axes) if by_columns else (*nest.axes, *pieces)
    shape = tuple(axis.extent for axis in axes)
    strides = dense_strides(shape)
    partials = Buffer(shape, nest.value.dtype, strides=strides, device=nest.buffer.device, origin=nest.origin)
    is_whole = axes[0] is number and not kept
    partial = nest.rewritten({divided: number * chunk + within}, buffer=partials, axes=axes, inner=(within, *kept))
    partial.offset, partial.chunks = dot(axes, strides), (divided.extent, chunk) if is_whole else None

    piece = Axis(product(axis.extent for axis in pieces))
    at: dict[Axis, Index] = spread(piece, pieces)
    value = Load(partials, (dot([at.get(axis, axis) for axis in axes], strides),))
    return partial, Nest(nest.buffer, nest.offset, value, nest.axes, nest.origin, (piece,), Mode.REDUCE, nest.combine)
