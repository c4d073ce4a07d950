"""What the routines need of their operands' layouts."""

from dataclasses import dataclass
from typing import TypeAlias

from ..ir.contraction import (
    Attention,
    Contraction,
    Convolution,
    ImplicitGemm,
    Lstm,
    Matmul,
    PackedGemm,
    PagedAttention,
    Sampling,
    Sddmm,
    Spmm,
    WeightGradient,
)
from ..ir.index import Axis, Index, axes_of, divide_exactly, hint, is_size, stride_of
from ..ir.scalar import Load, Scalar
from ..ir.tensor import CHANNELS_LAST, Buffer, Indices, dense_strides
from ..targets import Target


@dataclass(frozen=True)
class StridedOperand:
    """An operand as a routine reads it. `start` may depend on the batch axis in any way."""

    buffer: Buffer
    start: Index
    batch: Index
    strides: tuple[Index, ...]  # Along the dimensions that the routine walks itself.
    channels_last: bool = False


Operands: TypeAlias = dict[str, StridedOperand]


def start_and_strides(offset: Index, indices: Indices) -> tuple[Index, tuple[Index, ...]] | None:
    """The offset as a start and a stride for each index. None if a stride varies or is negative."""
    strides: list[Index] = []
    for index in indices:
        stride = stride_of(offset, index) if isinstance(index, Axis) else 0
        if stride is None or not is_size(stride) or hint(stride) < 0:
            return None
        strides.append(stride)
        offset -= index * stride
    return offset, tuple(strides)


def in_place(
    contraction: Contraction, name: str, value: Scalar, indices: Indices, target: Target
) -> StridedOperand | None:
    """The operand where it already lies, or None if it has to be copied out first."""
    if not isinstance(value, Load) or value.mask is not None or value.inputs:
        return None
    if not contraction.reads(name, value.dtype, value.buffer.dtype):
        return None
    if name == "ends":
        is_dense = not isinstance(indices[0], Axis) or stride_of(value.offset, indices[0]) == 1
        return StridedOperand(value.buffer, value.offset - indices[0], 0, (1,)) if is_dense else None
    has_planes = isinstance(contraction, Convolution | WeightGradient)
    has_pixels = isinstance(contraction, PackedGemm | ImplicitGemm)
    batch, walked = (0, indices) if has_planes or has_pixels else (indices[0], indices[1:])
    if (found := start_and_strides(value.offset, walked)) is None:
        return None
    start, strides = found
    assert axes_of(start) <= axes_of(batch)
    # cuBLAS steps evenly from one matrix to the next.
    if target.has_libraries and isinstance(contraction, Matmul) and isinstance(batch, Axis):
        step = stride_of(start, batch)
        if step is None or hint(step) < 0:
            return None
    shape = [index.extent if isinstance(index, Axis) else 1 for index in walked]

    def follows(wanted: Indices, first: int = 0) -> bool:
        return all(size == 1 or a == b for size, a, b in list(zip(shape, strides, wanted))[first:])

    channels_last = False
    if has_planes:
        if not follows(dense_strides(shape), first=0 if name == "weight" else 2):
            channels_last = name == "weight" and follows(dense_strides(shape, CHANNELS_LAST))
            if not channels_last:
                return None
    elif isinstance(contraction, ImplicitGemm):
        if name == "left" and not follows(dense_strides(shape)):
            return None
    elif isinstance(contraction, PackedGemm):
        if not follows(dense_strides(shape), first=0 if name == "weight" else 3):
            return None
        if name == "input" and any(divide_exactly(stride, contraction.per_word) is None for stride in strides[:3]):
            return None
    elif isinstance(contraction, Attention | Lstm | PagedAttention | Sampling | Sddmm | Spmm):
        is_broadcast_mask = name == "mask" and strides[1] == 0
        if not (is_broadcast_mask or follows((0, 1), first=1)):
            return None
    return StridedOperand(value.buffer, start, batch, strides, channels_last)
