"""Pooling. Each window is reduced one dimension at a time, the contiguous one last."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..graph.primitives import TAP_RADIX, kiln
from ..ir.dtypes import lowest
from ..ir.index import Index, ceil_divide, maximum, minimum, product
from ..ir.scalar import Constant, Position, Scalar, apply, both, cast, select, within
from ..ir.tensor import Indices, Tensor
from .arithmetic import is_nan
from .building import filled, fold, generate, inside, number, read_padded, read_where, replaced, store
from .registry import Result, Table, Unsupported, aten
from .scatter import scatter_add
from .views import reshape

lowers = Table()
_UNROLLED_WIDTH = 7
_UNROLLED_AREA = 25
_UNROLLED_OVERLAPS = 9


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


def winning_tap(x: Tensor, best: Tensor, window: Sequence[Slide], radix: int) -> Tensor:
    """As `y * radix + x`, which element of each window eager picks: the last NaN, or else the first maximum."""
    rows, columns = window
    if rows.kernel * columns.kernel > _UNROLLED_AREA:
        raise Unsupported("it needs the indices of a large window")

    def tap(at: Indices) -> Scalar:
        winner: Scalar = Constant(-1, torch.int32)
        for i, j in itertools.product(range(rows.kernel), range(columns.kernel)):
            source = [*at[:-2], rows.source(at[-2], i), columns.source(at[-1], j)]
            value = read_padded(x, source, 0, [-2, -1])
            wins = both(
                inside(source[-2:], x.shape[-2:]), is_nan(value) | apply("eq", value, best.at(at)) & (winner < 0)
            )
            assert wins is not None
            winner = select(wins, i * radix + j, winner)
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
    taps = winning_tap(x, best, window, columns.kernel)

    def position(at: Indices) -> Scalar:
        tap = cast(taps.at(at), torch.int64)
        row: Scalar = Constant(0, torch.int64)
        for i in range(1, rows.kernel):
            row = row + cast(tap >= i * columns.kernel, torch.int64)
        corner = Position(rows.source(at[-2], 0) * x.shape[-1] + columns.source(at[-1], 0))
        return corner + row * Position(rows.dilation * x.shape[-1]) + (tap - row * columns.kernel) * columns.dilation

    return [best, generate(shape, position)]


@lowers(kiln.max_pool_taps)
def max_pool_taps(
    x: Tensor,
    pooled: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
) -> Tensor:
    return winning_tap(x, pooled, slides(x.rank, kernel_size, stride, padding), TAP_RADIX)


def _from_windows(
    shape: Indices, grad: Tensor, window: Sequence[Slide], passes: Callable[[Indices, Indices], Scalar]
) -> Tensor:
    """Each element sums the gradients of the windows for which `passes(window's indices, tap in it)` holds."""

    def term(at: Indices, back: Indices) -> Scalar:
        outputs = [(at[slide.dim] + slide.padding) // slide.stride - steps for slide, steps in zip(window, back)]
        taps = [at[slide.dim] - slide.source(output, 0) for slide, output in zip(window, outputs)]
        source = [*at[:-2], *outputs]
        return read_where(inside(outputs, grad.shape[-2:]), select(passes(source, taps), grad.at(source), 0), 0)

    overlaps = [ceil_divide(slide.kernel, slide.stride) for slide in window]
    return fold("add", shape, lambda _: overlaps, term, _UNROLLED_OVERLAPS)


@lowers(kiln.max_pool_backward)
def max_pool_backward(
    grad: Tensor,
    taps: Tensor,
    channels_last: bool,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    out: Result,
) -> Tensor:
    def passes(source: Indices, tap: Indices) -> Scalar:
        return apply("eq", cast(taps.at(source), torch.int32), Position(tap[0] * TAP_RADIX + tap[1], torch.int32))

    return _from_windows(out.shape, grad, slides(grad.rank, kernel_size, stride, padding), passes)


@lowers(aten.max_pool2d_with_indices_backward)
def max_pool_backward_by_indices(
    grad_output: Tensor,
    x: Tensor,
    indices: Tensor,
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: object,
) -> Tensor:
    def planes(tensor: Tensor) -> Tensor:
        return reshape(tensor, (*tensor.shape[:-2], product(tensor.shape[-2:])))

    zeros = planes(filled(x.shape, 0, x.dtype))
    return reshape(scatter_add(zeros, -1, planes(indices), planes(grad_output)), x.shape)


def _divided(totals: Tensor, counts: Tensor) -> Tensor:
    """Divides by counts that depend on the last two indices alone."""
    counts = store(counts)
    return generate(totals.shape, lambda at: totals.at(at) / counts.at(at[-2:]))


def _window_sizes(
    shape: Indices, pooled: Result | Tensor, window: Sequence[Slide], count_include_pad: bool, divisor_override: Any
) -> Tensor:
    def span(slide: Slide, output: Index) -> Index:
        margin = slide.padding if count_include_pad else 0
        end = minimum(slide.source(output, slide.kernel), shape[slide.dim] + margin)
        return end - maximum(slide.source(output, 0), -margin)

    def count(at: Indices) -> Scalar:
        return number(divisor_override or product(map(span, window, at)), pooled.dtype)

    return generate(pooled.shape[-2:], count)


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

    counts = _window_sizes(x.shape, out, window, count_include_pad, divisor_override)
    return _divided(_pool("add", x, window, out.shape, 0), counts)


@lowers(aten.avg_pool2d_backward)
def average_pool_backward(
    grad_output: Tensor,
    x: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any,
) -> Tensor:
    def passes(source: Indices, tap: Indices) -> Scalar:
        return within(tap[0], window[0].kernel) & within(tap[1], window[1].kernel)

    window = slides(x.rank, kernel_size, stride, padding)
    counts = _window_sizes(x.shape, grad_output, window, count_include_pad, divisor_override)
    return _from_windows(x.shape, store(_divided(grad_output, counts)), window, passes)


def _stretch(index: Index, size: Index, count: Index) -> tuple[Index, Index]:
    """Where part `index` of `count` starts among `size` elements, and how many it touches."""
    start = index * size // count
    return start, ceil_divide((index + 1) * size, count) - start


def _stretch_sums(x: Tensor, shape: Indices) -> Tensor:
    def along(source: Tensor, dim: int) -> Tensor:
        def part(at: Indices) -> tuple[Index, Index]:
            return _stretch(at[dim], source.shape[dim], shape[dim])

        def term(at: Indices, tap: Indices) -> Scalar:
            return source.at(replaced(at, dim, part(at)[0] + tap[0]))

        return fold("add", replaced(source.shape, dim, shape[dim]), lambda at: [part(at)[1]], term)

    return along(along(x, x.rank - 2), x.rank - 1)


def _stretch_sizes(shape: Indices, pooled: Result | Tensor) -> Tensor:
    def count(at: Indices) -> Scalar:
        return number(product(_stretch(at[dim], shape[dim], pooled.shape[dim])[1] for dim in (-2, -1)), pooled.dtype)

    return generate(pooled.shape[-2:], count)


@lowers(aten._adaptive_avg_pool2d)
def adaptive_average_pool(x: Tensor, output_size: object, out: Result) -> Tensor:
    return _divided(_stretch_sums(x, out.shape), _stretch_sizes(x.shape, out))


@lowers(aten._adaptive_avg_pool2d_backward)
def adaptive_average_pool_backward(grad_output: Tensor, x: Tensor) -> Tensor:
    """The windows that touch an element are found as the elements that a window touches are."""
    return _stretch_sums(store(_divided(grad_output, _stretch_sizes(x.shape, grad_output))), x.shape)
