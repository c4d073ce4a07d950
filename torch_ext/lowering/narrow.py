"""Quantizing, and the products and convolutions of narrow types."""

import torch

from ..graph.narrow import LEVELS
from ..graph.primitives import kiln
from ..ir.contraction import BFloat16Convolution, Int8Convolution, Int8Weights
from ..ir.index import ceil_divide, hint, product
from ..ir.scalar import Scalar, apply, cast, select
from ..ir.tensor import Indices, Tensor, stage_of
from ..targets import Target
from .building import converted, elementwise, fold, keep, number, read_padded, widened
from .contractions import result_of
from .convolution import windows
from .matmul import mm
from .registry import Result, Table
from .views import reshape, transpose

lowers = Table()
_ROUTINES = {torch.uint8: Int8Convolution, torch.float32: Int8Weights, torch.bfloat16: BFloat16Convolution}
_FEW_ROWS = 8


@lowers(kiln.quantize.default)
def quantize(x: Tensor, scale: float, zero: int) -> Tensor:
    def level(value: Scalar) -> Scalar:
        moved = apply("fma", value, number(1 / scale, x.dtype), number(zero + 0.5, x.dtype))
        raised = select(moved > 0, moved, 0)
        return cast(select(raised < LEVELS, raised, LEVELS), torch.uint8)

    return keep(elementwise(level, x))  # Or a later reader might have the wide operand stored instead.


@lowers(kiln.dequantize.default)
def dequantize(x: Tensor, scale: float, zero: int) -> Tensor:
    offset, factor = (number(float(each), torch.float32) for each in (zero, scale))
    return elementwise(lambda level: (cast(level, torch.float32) - offset) * factor, x)


@lowers(kiln.narrow_convolution.default)
def narrow_convolution(
    x: Tensor,
    weight: Tensor,
    filters: int,
    kernel_size: Indices,
    stride: Indices,
    padding: Indices,
    dilation: Indices,
    groups: int,
    zero: int,
    out: Result,
) -> Tensor:
    (images, *sides, given), pixels = x.shape, product(out.shape[:3])
    channels = ceil_divide(given, weight.shape[3]) * weight.shape[3]
    words = Tensor((images, *sides, channels), x.dtype, lambda at: read_padded(x, at, 0, [3]))
    window = windows((0, 0, *sides), (0, 0, *out.shape[1:3]), (0, 0, *kernel_size), stride, padding, dilation)
    operands = {"input": stage_of(x if channels == given else words), "weight": stage_of(weight)}
    problem = _ROUTINES[x.dtype](1, pixels, filters, operands, images, groups, channels, *window, dtype=out.dtype)
    problem.padding = zero * 0x01010101
    return reshape(result_of(problem).read(), out.shape)


@lowers(kiln.linear_by_bytes.default)
def linear_by_bytes(x: Tensor, weight: Tensor, out: Result, on: Target) -> Tensor:
    """A few rows are bound by reading the weights, and read the bytes. More are worth widening them first."""
    wide = elementwise(lambda value: value * (1 / 128), widened(weight, x.dtype))
    if hint(x.shape[0]) > _FEW_ROWS:
        return mm(x, transpose(converted(wide, x.dtype), 0, 1), on)
    return fold("add", out.shape, lambda _: x.shape[1:], lambda at, k: x.at([at[0], *k]) * wide.at([at[1], *k]))
