"""Operators of our own, for what ATen has no word for. The functions define them; lowerings do the work in practice."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define
from ..library import kiln as kiln  # Taken from here, it is sure to hold these operators.

TAP_RADIX = 16  # A window's tap at (y, x) is stored as the byte y * TAP_RADIX + x.
NO_TAP = 255  # The window passes no gradient on.

_WORD = 0xFFFFFFFF


@define("(Tensor seed, SymInt[] size) -> Tensor", lambda seed, size: seed.new_empty(size, dtype=torch.float32))
def uniform(seed: Tensor, size: Sequence[int]) -> Tensor:
    """The stream that a seed names, in [0, 1): Threefry-2x32 of each position, as in cpp/include/random.h."""
    position = torch.arange(math.prod(size), device=seed.device)
    low, high = position & _WORD, position >> 32
    keys = [seed & _WORD, seed >> 32 & _WORD, (seed ^ seed >> 32 ^ 0x1BD11BDA) & _WORD]
    for step, rotation in zip(range(13), (13, 15, 26, 6, 17, 29, 16, 24) * 2):
        if step % 4 == 0:
            low, high = low + keys[step // 4 % 3], high + keys[(step // 4 + 1) % 3] + step // 4 & _WORD
        low = low + high & _WORD
        high = (high << rotation | high >> 32 - rotation) & _WORD ^ low
    return ((low >> 8).float() * 2.0**-24).view(size)


def _corners(pooled: Tensor, stride: Sequence[int], padding: Sequence[int]) -> tuple[Tensor, Tensor]:
    places = (torch.arange(size, device=pooled.device) for size in pooled.shape[-2:])
    rows, columns = (place * step - margin for place, step, margin in zip(places, stride, padding))
    return rows[:, None], columns


@define(
    "(Tensor x, Tensor pooled, int[] kernel_size, int[] stride, int[] padding, bool ceil_mode) -> Tensor",
    lambda x, pooled, *window: torch.empty_like(pooled, dtype=torch.uint8),
)
def max_pool_taps(
    x: Tensor, pooled: Tensor, kernel_size: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> Tensor:
    """Where in its window each maximum lies: an eighth of the memory of ATen's indices."""
    _, indices = F.max_pool2d(x, kernel_size, stride, padding, ceil_mode=ceil_mode, return_indices=True)
    top, left = _corners(pooled, stride, padding)
    taps = (indices // x.shape[-1] - top) * TAP_RADIX + indices % x.shape[-1] - left
    return torch.empty_like(pooled, dtype=torch.uint8).copy_(taps)


def _like_input(grad: Tensor, taps: Tensor, size: Sequence[int], channels_last: bool, *window: object) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(size, dtype=grad.dtype, device=grad.device, memory_format=layout)


@define(
    "(Tensor grad, Tensor taps, SymInt[] size, bool channels_last, int[] kernel_size, int[] stride, int[] padding)"
    " -> Tensor",
    _like_input,
)
def max_pool_backward(
    grad: Tensor,
    taps: Tensor,
    size: list[int],
    channels_last: bool,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
) -> Tensor:
    top, left = _corners(grad, stride, padding)
    passes = taps != NO_TAP
    indices = ((top + taps // TAP_RADIX) * size[-1] + left + taps % TAP_RADIX) * passes
    planes = grad.new_zeros(size).flatten(-2).scatter_add(-1, indices.flatten(-2), grad.where(passes, 0).flatten(-2))
    return _like_input(grad, taps, size, channels_last).copy_(planes.view(size))


def _packed(mask: Tensor, row_shape: Sequence[int]) -> Tensor:
    return mask.new_empty((*mask.shape[: -len(row_shape)], -(-math.prod(row_shape) // 8)), dtype=torch.uint8)


@define("(Tensor mask, int[] row_shape) -> Tensor", _packed)
def pack_mask(mask: Tensor, row_shape: list[int]) -> Tensor:
    """The last dimensions, of shape `row_shape`, as a row of bits: the lowest bit of each byte comes first."""
    rows = F.pad(mask.flatten(-len(row_shape)), (0, -math.prod(row_shape) % 8))
    return (rows.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1, dtype=torch.uint8).contiguous()


@define(
    "(Tensor bits, int[] row_shape) -> Tensor",
    lambda bits, row_shape: bits.new_empty((*bits.shape[:-1], *row_shape), dtype=torch.bool),
)
def unpack_mask(bits: Tensor, row_shape: list[int]) -> Tensor:
    rows = (bits[..., None] >> torch.arange(8) & 1).flatten(-2)
    return rows[..., : math.prod(row_shape)].unflatten(-1, row_shape).bool().contiguous()


@define("(Tensor x, Tensor vectors) -> Tensor", lambda x, vectors: x.new_empty(x.shape[0], vectors.shape[1]))
def project_rows(x: Tensor, vectors: Tensor) -> Tensor:
    """A product that is lowered to loops, so that it can share one pass over `x` with `combine_rows`."""
    return x @ vectors


@define("(Tensor x, Tensor weights) -> Tensor", lambda x, weights: x.new_empty(x.shape[1], weights.shape[1]))
def combine_rows(x: Tensor, weights: Tensor) -> Tensor:
    return x.T @ weights


@define("(Tensor x, Tensor matrix) -> Tensor", lambda x, matrix: x.new_empty(x.shape[0], matrix.shape[0]))
def dot_rows(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` for a few rows of float32. It is lowered to loops, with which what computes `matrix` fuses."""
    return x @ matrix.float().T


@define("(Tensor scalar, Device device) -> Tensor", lambda scalar, device: scalar.new_empty((), device=device))
def upload(scalar: Tensor, device: torch.device) -> Tensor:
    """A copy would wait for the device, and a fill does not. A replayed graph has its scalars there already."""
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device) if scalar.is_cpu else scalar.clone()


@define(
    "(Tensor x, Tensor weight, Tensor ends) -> Tensor", lambda x, weight, ends: x.new_empty(x.shape[0], weight.shape[2])
)
def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """The rows from `ends[e - 1]` up to `ends[e]` times expert e's matrix. Rows past the last end give zeros."""
    result, start = x.new_zeros(len(x), weight.shape[2]), 0
    for matrix, end in zip(weight, ends.tolist()):
        end = max(end, start)
        result[start:end], start = x[start:end] @ matrix, end
    return result


@define(
    "(Tensor gates, Tensor weight, Tensor hidden, Tensor cell, bool reverse) -> Tensor",
    lambda gates, weight, hidden, cell, reverse: gates.new_empty(gates.shape[0] + 1, *hidden.shape),
)
def lstm(gates: Tensor, weight: Tensor, hidden: Tensor, cell: Tensor, reverse: bool) -> Tensor:
    """The hidden state at each position, and then the last cell state. `gates` is the input's part of each gate."""
    found = {}
    for step in sorted(range(gates.shape[0]), reverse=reverse):
        sums = (hidden @ weight.T + gates[step]).view(hidden.shape[0], 4, -1)
        admit, keep, news, show = (sums[:, number] for number in range(4))
        cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
        hidden = found[step] = show.sigmoid() * cell.tanh()
    return torch.stack([*(found[step] for step in range(gates.shape[0])), cell])


@define("(Tensor x, ScalarType dtype) -> Tensor", lambda x, dtype: torch.empty_like(x, dtype=dtype))
def as_half(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that the program did not ask for, so generated code need not round."""
    return x.to(dtype, copy=True)


def in_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For a float32 result that a pass has computed in place of one of this type."""
    return kiln.as_half(x, dtype) if dtype.itemsize == 2 else x.to(dtype)
