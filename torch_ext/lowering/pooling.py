"""Pooling. Each window is reduced one dimension at a time, the contiguous one last."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir.dtypes import lowest
from ..ir.index import Index, ceil_divide, maximum, minimum, product
from ..ir.scalar import Constant, Position, Scalar, apply, both, cast, select
from ..ir.tensor import Indices, Tensor
from .arithmetic import is_nan
from .building import fold, generate, inside, number, read_padded, replaced, store
from .registry import Result, Table, Unsupported, aten

lowers = Table()
_UNROLLED_WIDTH = 7
_UNROLLED_AREA = 25


class Slide(NamedTuple):
    """How a window moves along one dimension."""

    dim: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    def source(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation - self.padding


def slides(
    rank: int, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int] = (1,)
) -> list[Slide]:
    settings = [[value] if isinstance(value, int) else value for value in (kernel, stride or kernel, padding, dilation)]
    if not all(isinstance(value, int) for values in settings for value in values):
        raise Unsupported("its window has a symbolic size")
    return [Slide(rank - 2 + i, *(values[i % len(values)] for values in settings)) for i in range(2)]


def _pool_along(combine: str, x: Tensor, slide: Slide, size: Index, padding: float) -> Tensor:
    def term(at: Indices, tap: Indices) -> Scalar:
        return read_padded(x, replaced(at, slide.dim, slide.source(at[slide.dim], tap[0])), padding, [slide.dim])

    return fold(combine, replaced(x.shape, slide.dim, size), lambda _: [slide.kernel], term, _UNROLLED_WIDTH)


def _pool(combine: str, x: Tensor, window: Sequence[Slide], shape: Indices, padding: float) -> Tensor:
    for slide in window:
        x = _pool_along(combine, x, slide, shape[slide.dim], padding)
    return x


def winning_tap(x: Tensor, best: Tensor, window: Sequence[Slide]) -> Tensor:
    """Which element of each window eager picks: the last NaN, or else the first maximum."""
    rows, columns = window
    if rows.kernel * columns.kernel > _UNROLLED_AREA:
        raise Unsupported("it needs the indices of a large window")

    def tap(at: Indices) -> Scalar:
        winner: Scalar = Constant(-1, torch.int32)
        for number_, (i, j) in enumerate(itertools.product(range(rows.kernel), range(columns.kernel))):
            source = [*at[:-2], rows.source(at[-2], i), columns.source(at[-1], j)]
            value = read_padded(x, source, 0, [-2, -1])
            wins = both(
                inside(source[-2:], x.shape[-2:]), is_nan(value) | apply("eq", value, best.at(at)) & (winner < 0)
            )
            assert wins is not None
            winner = select(wins, number_, winner)
        return winner

    return store(generate(best.shape, tap))


@lowers(aten.max_pool2d_with_indices)
def max_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    out: Sequence[Result | None],
) -> list[Tensor]:
    rows, columns = window = slides(x.rank, kernel_size, stride, padding, dilation)
    shape = next(result.shape for result in out if result)
    best = _pool("maximum", x, window, shape, lowest(x.dtype))
    if out[1] is None:
        return [best]
    taps = winning_tap(x, best, window)

    def position(at: Indices) -> Scalar:
        tap = cast(taps.at(at), torch.int64)
        row: Scalar = Constant(0, torch.int64)
        for i in range(1, rows.kernel):
            row = row + cast(tap >= i * columns.kernel, torch.int64)
        corner = Position(rows.source(at[-2], 0) * x.shape[-1] + columns.source(at[-1], 0))
        return corner + row * Position(rows.dilation * x.shape[-1]) + (tap - row * columns.kernel) * columns.dilation

    return [best, generate(shape, position)]


def _divided(totals: Tensor, counts: Tensor) -> Tensor:
    """Divides by counts that depend on the last two indices alone."""
    counts = store(counts)
    return generate(totals.shape, lambda at: totals.at(at) / counts.at(at[-2:]))


@lowers(aten.avg_pool2d)
def average_pool(
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any,
    out: Result,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("it averages integers")
    window = slides(x.rank, kernel_size, stride, padding)

    def span(slide: Slide, output: Index) -> Index:
        margin = slide.padding if count_include_pad else 0
        end = minimum(slide.source(output, slide.kernel), x.shape[slide.dim] + margin)
        return end - maximum(slide.source(output, 0), -margin)

    def count(at: Indices) -> Scalar:
        return number(divisor_override or product(map(span, window, at)), x.dtype)

    return _divided(_pool("add", x, window, out.shape, 0), generate(out.shape[-2:], count))


@lowers(aten._adaptive_avg_pool2d)
def adaptive_average_pool(x: Tensor, output_size: object, out: Result) -> Tensor:
    def start(dim: int, index: Index) -> Index:
        return index * x.shape[dim] // out.shape[dim]

    def span(dim: int, index: Index) -> Index:
        return ceil_divide((index + 1) * x.shape[dim], out.shape[dim]) - start(dim, index)

    def along(source: Tensor, dim: int) -> Tensor:
        def term(at: Indices, tap: Indices) -> Scalar:
            return source.at(replaced(at, dim, start(dim, at[dim]) + tap[0]))

        return fold("add", replaced(source.shape, dim, out.shape[dim]), lambda at: [span(dim, at[dim])], term)

    counts = generate(out.shape[-2:], lambda at: number(span(-2, at[0]) * span(-1, at[1]), x.dtype))
    return _divided(along(along(x, x.rank - 2), x.rank - 1), counts)
