"""Products and convolutions over packed weights, and the torch code that packs them.

A packed matrix is [column // LINE, depth, column % LINE], with zeros up to a whole line. That suits every vector
width, so an exported program's weights need no repacking on another CPU.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define

LINE = 16
# The finite points of the transforms in cpp/routines/winograd.cpp, by the side of an output tile.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


def is_depthwise(channels: object, filters: object, groups: object) -> bool:
    return channels == filters == groups != 1


def output_sides(sides: Sequence[int], *window: Sequence[int]) -> list[int]:
    """Of a convolution with this kernel, stride, padding and dilation."""
    windows = zip(sides, *window)
    return [(size + 2 * margin - gap * (taps - 1) - 1) // step + 1 for size, taps, step, margin, gap in windows]


def pack_matrices(matrices: Tensor) -> Tensor:
    """From [group, column, depth]. Each group starts a line."""
    _, columns, depth = matrices.shape
    padded = F.pad(matrices, (0, 0, 0, -columns % LINE)) if columns % LINE else matrices
    return padded.reshape(-1, LINE, depth).transpose(1, 2).contiguous()


def pack_filters(weight: Tensor, groups: int) -> Tensor:
    """The depth runs over y, x and channels. Depthwise filters lie side by side, as one group."""
    groups = 1 if is_depthwise(weight.shape[1] * groups, len(weight), groups) else groups
    return pack_matrices(weight.permute(0, 2, 3, 1).reshape(groups, len(weight) // groups, -1))


def _unpack(packed: Tensor, groups: int, columns: int) -> Tensor:
    """As [column of any group, depth]."""
    return packed.transpose(1, 2).reshape(groups, -1, packed.shape[1])[:, :columns].flatten(0, 1)


def _weight_transform(side: int) -> Tensor:
    """From a filter's nine taps, y first, to its transformed positions, x first."""
    points = _POINTS[side]
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    along = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64)
    return torch.einsum("jx,iy->jiyx", along, along).reshape(-1, 9)


def _like_winograd(weight: Tensor, side: int) -> Tensor:
    return weight.new_empty(-(-weight.shape[0] // LINE), (side + 2) ** 2 * weight.shape[1], LINE)


@define("(Tensor weight, int side) -> Tensor", _like_winograd)
def pack_winograd(weight: Tensor, side: int) -> Tensor:
    transformed = (weight.double().flatten(2) @ _weight_transform(side).T).float()
    return pack_matrices(transformed.transpose(1, 2).reshape(1, len(weight), -1))


@define(
    "(Tensor x, Tensor weight, int columns, int[] tiling) -> Tensor",
    lambda x, weight, columns, tiling: x.new_empty(x.shape[0], columns),
)
def packed_matmul(x: Tensor, weight: Tensor, columns: int, tiling: Sequence[int]) -> Tensor:
    return x @ _unpack(weight, 1, columns).T


def _like_result(
    x: Tensor,
    weight: Tensor,
    filters: int,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    channels_last: bool,
    *tactic: object,
) -> Tensor:
    sides = output_sides(x.shape[2:], kernel_size, stride, padding, dilation)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty((x.shape[0], filters, *sides), dtype=x.dtype, device=x.device, memory_format=layout)


@define(
    "(Tensor x, Tensor weight, int filters, int[] kernel_size, int[] stride, int[] padding, int[] dilation, int groups,"
    " bool channels_last, int winograd, int[] tiling) -> Tensor",
    _like_result,
)
def packed_convolution(
    x: Tensor,
    weight: Tensor,
    filters: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    channels_last: bool,
    winograd: int,
    tiling: Sequence[int],
) -> Tensor:
    """`channels_last` gives the strides that the result has if it leaves generated code."""
    parts = 1 if is_depthwise(x.shape[1], filters, groups) else groups
    taps = _unpack(weight, parts, filters // parts).unflatten(1, (-1, x.shape[1] // groups))
    if winograd:
        taps = (torch.linalg.pinv(_weight_transform(winograd)) @ taps.double()).float()
    result = F.conv2d(x, taps.mT.unflatten(2, kernel_size), None, stride, padding, dilation, groups)
    return _like_result(x, weight, filters, kernel_size, stride, padding, dilation, groups, channels_last).copy_(result)
