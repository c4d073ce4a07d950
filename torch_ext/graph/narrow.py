"""Operators on bytes and bfloat16. As elsewhere, the functions define them and lowerings do the work in practice."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define
from .packing import LINE, output_sides

LEVELS = 255  # Steps between the least and the greatest activation.


@define("(Tensor x, float scale, int zero) -> Tensor", lambda x, scale, zero: torch.empty_like(x, dtype=torch.uint8))
def quantize(x: Tensor, scale: float, zero: int) -> Tensor:
    """Halves round up, and NaN gives 0."""
    return (x.double() * float(torch.tensor(1 / scale)) + (zero + 0.5)).float().nan_to_num(0).clamp(0, LEVELS).byte()


@define("(Tensor x, float scale, int zero) -> Tensor", lambda x, scale, zero: torch.empty_like(x, dtype=torch.float32))
def dequantize(x: Tensor, scale: float, zero: int) -> Tensor:
    return (x.float() - zero) * scale


def pack_words(weight: Tensor, groups: int) -> Tensor:
    """From [filter, y, x, channel] to [line, word of depth, filter in the line, element in the word]."""
    per_word, filters = 4 // weight.itemsize, len(weight) // groups
    weight = _padded_to_words(weight, per_word).reshape(groups, filters, -1)
    weight = F.pad(weight, (0, 0, 0, -filters % LINE)) if filters % LINE else weight
    return weight.reshape(-1, LINE, weight.shape[2] // per_word, per_word).transpose(1, 2).contiguous()


def _padded_to_words(x: Tensor, per_word: int) -> Tensor:
    return F.pad(x, (0, -x.shape[-1] % per_word)) if x.shape[-1] % per_word else x


def _like_sums(x: Tensor, weight: Tensor, filters: int, *window: Any) -> Tensor:
    sides = output_sides(x.shape[1:3], *window[:4])
    return x.new_empty((x.shape[0], *sides, filters), dtype=torch.int32 if x.dtype == torch.uint8 else torch.float32)


@define(
    "(Tensor x, Tensor weight, int filters, int[] kernel_size, int[] stride, int[] padding, int[] dilation, int groups,"
    " int zero) -> Tensor",
    _like_sums,
)
def narrow_convolution(
    x: Tensor,
    weight: Tensor,
    filters: int,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    zero: int,
) -> Tensor:
    """Over [image, y, x, channel], padded with `zero`. Bytes give exact sums in int32, and floats give float32."""
    x, wide = _padded_to_words(x, weight.shape[3]), torch.float64 if x.dtype == torch.uint8 else torch.float32
    rows = weight.transpose(1, 2).reshape(groups, -1, *kernel_size, x.shape[3] // groups)[:, : filters // groups]
    padded = F.pad(x.permute(0, 3, 1, 2).to(wide), [margin for margin in padding[::-1] for _ in range(2)], value=zero)
    sums = F.conv2d(padded, rows.flatten(0, 1).permute(0, 3, 1, 2).to(wide), None, stride, 0, dilation, groups)
    return _like_sums(x, weight, filters, kernel_size, stride, padding, dilation).copy_(sums.permute(0, 2, 3, 1))


@define("(Tensor x, Tensor weight) -> Tensor", lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
def linear_by_bytes(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T / 128`, for a GPU. The division keeps the sums within the range of float16."""
    return x @ (weight.T.to(x.dtype) / 128)
