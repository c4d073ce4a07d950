"""Products and convolutions over packed weights."""

from collections.abc import Sequence

from ..graph.packing import is_depthwise
from ..graph.primitives import kiln
from ..ir.contraction import PackedConvolution, PackedDepthwise, Window, Winograd
from ..ir.index import product
from ..ir.tensor import CHANNELS_LAST, Indices, Tensor
from .contractions import operands_of, result_of
from .convolution import windows
from .registry import Result, Table
from .views import permute, reshape

lowers = Table()


@lowers(kiln.packed_matmul.default)
def packed_matmul(x: Tensor, weight: Tensor, columns: int, tiling: Sequence[int]) -> Tensor:
    rows, depth = x.shape
    operands = operands_of(input=reshape(x, (1, 1, rows, depth)), weight=weight)
    height, width = Window(1, 1, 1, 1, 0, 1), Window(rows, rows, 1, 1, 0, 1)
    problem = PackedConvolution(1, rows, columns, operands, 1, 1, depth, height, width, (0, *tiling))
    return reshape(result_of(problem).read(), (rows, columns))


@lowers(kiln.packed_convolution.default)
def packed_convolution(
    x: Tensor,
    weight: Tensor,
    filters: int,
    kernel_size: Indices,
    stride: Indices,
    padding: Indices,
    dilation: Indices,
    groups: int,
    channels_last: object,
    winograd: int,
    tiling: Sequence[int],
    out: Result,
) -> Tensor:
    (images, channels, *_), pixels = x.shape, (out.shape[0], *out.shape[2:])
    height, width = windows(x.shape, out.shape, (0, 0, *kernel_size), stride, padding, dilation)
    kind = Winograd if winograd else PackedDepthwise if is_depthwise(channels, filters, groups) else PackedConvolution
    operands = operands_of(input=permute(x, CHANNELS_LAST), weight=weight)
    problem = kind(1, product(pixels), filters, operands, images, groups, channels, height, width, (winograd, *tiling))
    return permute(reshape(result_of(problem).read(), (*pixels, filters)), (0, 3, 1, 2))
