"""Weights quantized in groups of 32, to 4, 6 or 8 bits.

A weight is `scale * (level - zero)`. Each group has a byte for its scale and one for its zero point, and a filter's
scales share one float. Weights and activations are both rotated by a Hadamard matrix, group by group, which leaves
their products as they were. That spreads an outlier over its group, where it would otherwise take most of the levels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 32
SCALE_UNIT = 2.0**-16  # What a scale of 1 decodes to. The microkernel has the same.
_TINY = 1e-37
_REFITS = 3


def rotated(x: Tensor) -> Tensor:
    """Each group times the Hadamard matrix. Doing so twice gives `GROUP * x`."""
    places = torch.arange(GROUP, device=x.device)
    parity = places[:, None] & places
    for shift in 4, 2, 1:
        parity = parity ^ (parity >> shift)
    return (x.reshape(-1, GROUP) @ (1 - 2 * (parity & 1)).to(x.dtype)).view(x.shape)


def rounded_activations(x: Tensor) -> Tensor:
    """What the microkernel multiplies in place of `rotated(x) / GROUP`. It takes the same steps, so it rounds alike."""
    groups = x.reshape(-1, GROUP) / GROUP
    for distance in 1, 2, 4, 8, 16:
        first, second = groups.view(-1, 2, distance).unbind(1)
        groups = torch.stack([first + second, first - second], 1).view(-1, GROUP)
    steps = (groups.abs().amax(1, keepdim=True) / 127).clamp(min=2.0**-136)
    return ((groups / steps).round() * steps).view(x.shape)


class Ranges(NamedTuple):
    """Each is [filter, group, 1]."""

    scales: Tensor
    zeros: Tensor

    def levels(self, groups: Tensor, bits: int) -> Tensor:
        return (groups / self.scales).add_(self.zeros).round_().clamp_(0, 2**bits - 1)


def best_ranges(groups: Tensor, bits: int) -> Ranges:
    """For [filter, group, weight]. In 4 bits, clipping pays: levels and ranges are fitted to each other in turn."""
    top = 2**bits - 1
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = (high / top - low / top).clamp(min=_TINY)
    if bits > 4:
        return Ranges(scales, -low / scales)
    ranges = _rescaled(Ranges(scales, -low / scales), scales * 0.96, top)
    mean = groups.mean(2, keepdim=True)
    centred = (groups - mean) / scales
    for _ in range(_REFITS):
        levels = ranges.levels(groups, bits)
        middle = levels.mean(2, keepdim=True)
        spread = levels.sub_(middle).square().sum(2, keepdim=True)
        slope = levels.mul_(centred).sum(2, keepdim=True) / spread * scales
        is_fitted = (spread > 0) & (slope > _TINY)
        ranges = Ranges(slope.where(is_fitted, ranges.scales), (middle - mean / slope).where(is_fitted, ranges.zeros))
    return ranges


def _rescaled(ranges: Ranges, scales: Tensor, top: int) -> Ranges:
    """With other scales, about the same centres."""
    return Ranges(scales, (ranges.zeros - top / 2) * (ranges.scales / scales) + top / 2)


def in_bytes(ranges: Ranges, units: Tensor, bits: int) -> Ranges:
    """The nearest ranges that can be stored, with scales in each filter's `units`."""
    counts = ranges.scales / units
    scales = (counts.ceil() if bits > 4 else counts.round()).clamp(1, 255) * units
    steps = 256 // 2**bits  # Of the zero point, between two levels.
    return Ranges(scales, (_rescaled(ranges, scales, 2**bits - 1).zeros * steps).round().clamp(0, 255) / steps)


def joined(levels: Tensor, ranges: Ranges, units: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """A filter's bytes and its scale. Each two groups give their scales and zero points, and then their levels."""
    header = torch.cat([(ranges.scales / units).round(), ranges.zeros * (256 // 2**bits)], 2)
    if bits == 4:
        low, high = levels.unflatten(2, (-1, 2, 4)).unbind(3)
        levels = low + 16 * high
    elif bits == 6:
        low, rest = levels.to(torch.uint8).unflatten(2, (-1, 4, 4)).split([3, 1], 3)
        levels = low | (rest >> _pair_shifts(levels) << 6)
    parts = (each.to(torch.uint8).reshape(len(levels), levels.shape[1] // 2, -1) for each in (header, levels))
    return torch.cat(list(parts), 2).flatten(1), units.flatten() / SCALE_UNIT


def encode(rows: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    groups = rotated(rows).unflatten(1, (-1, GROUP))
    ranges = best_ranges(groups, bits)
    units = (ranges.scales.amax(1, keepdim=True) / 255).clamp(min=2.0**-140)
    ranges = in_bytes(ranges, units, bits)
    return joined(ranges.levels(groups, bits), ranges, units, bits)


def nibbles_of(stored: Tensor) -> Tensor:
    """From [..., byte] to [..., level]. Of each four bytes, the low nibbles come first."""
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=stored.device)[:, None]
    return ((stored.unflatten(-1, (-1, 1, 4)) >> shifts) & 15).flatten(-3)


def _pair_shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 6, 2, dtype=torch.uint8, device=like.device)[:, None]


def _sixes_of(stored: Tensor) -> Tensor:
    """Three words hold twelve levels in their bytes' low bits, and the next four in the top two."""
    words = stored.unflatten(-1, (-1, 3, 4))
    rest = (words >> 6 << _pair_shifts(stored)).sum(-2, keepdim=True, dtype=torch.uint8)
    return torch.cat([words & 63, rest], -2).flatten(-3)


def decode(stored: Tensor, bits: int) -> Tensor:
    pairs = stored.unflatten(-1, (-1, 4 + 8 * bits))
    header, levels = pairs[..., :4].unflatten(-1, (2, 2)).float(), pairs[..., 4:].unflatten(-1, (2, -1))
    levels = nibbles_of(levels) if bits == 4 else _sixes_of(levels) if bits == 6 else levels
    return ((levels.float() - header[..., 1:] * (2**bits / 256)) * (header[..., :1] * SCALE_UNIT)).flatten(-3)
