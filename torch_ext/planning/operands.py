"""What the routines need of their operands' layouts."""

from dataclasses import dataclass
from typing import TypeAlias

from ..ir.contraction import Attention, Contraction, Convolution, SampledProduct, SparseProduct, WeightGradient
from ..ir.index import Axis, Index, axes_of, hint, is_size, stride_of
from ..ir.scalar import Load, Scalar
from ..ir.tensor import Buffer, Indices, dense_strides

CHANNELS_LAST = (0, 2, 3, 1)


@dataclass(frozen=True)
class StridedOperand:
    """An operand as a routine reads it. `start` may depend on the batch axis in any way."""

    buffer: Buffer
    start: Index
    batch: Index
    strides: tuple[Index, ...]  # Along the dimensions that the routine walks itself.
    channels_last: bool = False


Operands: TypeAlias = dict[str, StridedOperand]


def in_place(contraction: Contraction, name: str, value: Scalar, indices: Indices) -> StridedOperand | None:
    """The operand where it already lies, or None if it has to be copied out first."""
    if not isinstance(value, Load) or value.mask is not None or value.inputs or value.buffer.dtype != value.dtype:
        return None
    has_planes = isinstance(contraction, Convolution | WeightGradient)
    batch, walked = (0, indices) if has_planes else (indices[0], indices[1:])
    strides: list[Index] = []
    start = value.offset
    for index in walked:
        stride = stride_of(start, index) if isinstance(index, Axis) else 0
        if stride is None or not is_size(stride) or hint(stride) < 0:
            return None
        strides.append(stride)
        start -= index * stride
    assert axes_of(start) <= axes_of(batch)
    shape = [index.extent if isinstance(index, Axis) else 1 for index in walked]

    def follows(wanted: Indices, first: int = 0) -> bool:
        return all(size == 1 or a == b for size, a, b in list(zip(shape, strides, wanted))[first:])

    channels_last = False
    if has_planes:
        if not follows(dense_strides(shape), first=0 if name == "weight" else 2):
            channels_last = name == "weight" and follows(dense_strides(shape, CHANNELS_LAST))
            if not channels_last:
                return None
    elif isinstance(contraction, Attention | SampledProduct | SparseProduct):
        is_broadcast_mask = name == "mask" and strides[1] == 0
        if not (is_broadcast_mask or follows((0, 1), first=1)):
            return None
    return StridedOperand(value.buffer, start, batch, tuple(strides), channels_last)
