"""Pooling and its gradients. Each window is reduced one dimension at a time, the contiguous one last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..graph.primitives import TAP_RADIX, kiln
from ..ir.dtypes import highest, lowest
from ..ir.index import Index, dot, product
from ..ir.scalar import Position, Scalar, apply, both, cast, select, within
from ..ir.tensor import Indices, Tensor, dense_strides
from .arithmetic import is_nan
from .building import elementwise, filled, fold, generate, number, position_type, read_where, replaced, rounded, store
from .registry import Result, Table, Unsupported, aten
from .scatter import scatter_add
from .views import reshape
from .windows import Window, adaptive_windows, slides

lowers = Table()
Setting = Sequence[int]
_UNROLLED_WIDTH = 7
_UNROLLED_AREA = 25


def _pool(combine: str, x: Tensor, windows: Sequence[Window], shape: Indices, padding: float) -> Tensor:
    def along(source: Tensor, window: Window) -> Tensor:
        dim = window.dim % x.rank

        def term(at: Indices, tap: Indices) -> Scalar:
            element = source.at(replaced(at, dim, window.source(at[dim], tap[0])))
            return read_where(window.reads(at[dim], tap[0]), element, padding)

        return fold(combine, replaced(source.shape, dim, shape[dim]), lambda _: [window.width], term, _UNROLLED_WIDTH)

    return functools.reduce(along, windows, x)


def _winner(x: Tensor, best: Tensor, windows: Sequence[Window], label: Callable[[Indices, Indices], Index]) -> Tensor:
    """The label of the element that eager picks: the last NaN, or else the first maximum. Labels must rise."""
    x, best = rounded(x), rounded(best)
    dtype = position_type(product(window.size * TAP_RADIX for window in windows))

    def key(at: Indices, taps: Indices) -> Scalar:
        places = [window.source(at[window.dim], tap) for window, tap in zip(windows, taps)]
        value, name = x.at([*at[: -len(windows)], *places]), Position(label(taps, places), dtype)
        rank = select(is_nan(value), -1 - name, select(apply("eq", value, best.at(at)), name, highest(dtype)))
        mask = functools.reduce(both, (window.reads(at[window.dim], tap) for window, tap in zip(windows, taps)), None)
        return read_where(mask, rank, highest(dtype))

    least = fold("minimum", best.shape, lambda _: [window.width for window in windows], key, _UNROLLED_AREA)
    return elementwise(lambda rank: select(rank < 0, -1 - rank, rank), least)


def _maxima(x: Tensor, windows: Sequence[Window], out: Sequence[Result | None]) -> list[Tensor]:
    assert out[0] is not None
    best = _pool("maximum", x, windows, out[0].shape, lowest(x.dtype))
    strides = dense_strides([window.size for window in windows])
    return [best] if out[1] is None else [best, _winner(x, best, windows, lambda _, places: dot(places, strides))]


def _counts(pooled: Result | Tensor, windows: Sequence[Window], with_padding: bool, override: Any) -> Tensor:
    if not pooled.dtype.is_floating_point:
        raise Unsupported("it averages integers")

    def count(at: Indices) -> Scalar:
        return number(override or product(w.span(i, with_padding) for w, i in zip(windows, at)), pooled.dtype)

    return store(generate(pooled.shape[-len(windows) :], count))


def _means(
    x: Tensor, windows: Sequence[Window], out: Result, with_padding: bool = False, override: Any = None
) -> Tensor:
    counts = _counts(out, windows, with_padding, override)
    return elementwise(Scalar.__truediv__, _pool("add", x, windows, out.shape, 0), counts)


def _from_windows(
    shape: Indices, grad: Tensor, windows: Sequence[Window], passes: Callable[[Indices, Indices], Scalar]
) -> Tensor:
    """Each element sums the gradients of the windows for which `passes(the window's indices, its tap there)` holds."""

    def term(at: Indices, back: Indices) -> Scalar:
        outputs = [window.last_holding(at[window.dim]) - steps for window, steps in zip(windows, back)]
        taps = [at[window.dim] - window.source(output, 0) for window, output in zip(windows, outputs)]
        source = [*at[: -len(windows)], *outputs]
        exists = functools.reduce(both, map(within, outputs, grad.shape[-len(windows) :]), None)
        return read_where(exists, select(passes(source, taps), grad.at(source), 0), 0)

    return fold("add", shape, lambda _: [window.overlaps for window in windows], term, _UNROLLED_AREA)


def _spread_evenly(
    grad: Tensor, x: Tensor, windows: Sequence[Window], with_padding: bool = False, override: Any = None
) -> Tensor:
    def passes(source: Indices, taps: Indices) -> Scalar:
        masks = (within(tap, w.width) & w.reads(source[w.dim], tap) for w, tap in zip(windows, taps))
        return functools.reduce(Scalar.__and__, masks)

    shares = store(elementwise(Scalar.__truediv__, grad, _counts(grad, windows, with_padding, override)))
    return _from_windows(x.shape, shares, windows, passes)


def _register(rank: int) -> None:
    def operator(pattern: str) -> Any:
        return getattr(aten, pattern.format(f"{rank}d")).default

    @lowers(operator("max_pool{}_with_indices"))
    def max_pool(
        x: Tensor, kernel_size: Setting, stride: Setting, padding: Setting, dilation: Setting, ceil_mode: bool, out: Any
    ) -> list[Tensor]:
        return _maxima(x, slides(x.shape[-rank:], kernel_size, stride, padding, dilation), out)

    @lowers(operator("adaptive_max_pool{}"))
    def adaptive_max_pool(x: Tensor, output_size: object, out: Any) -> list[Tensor]:
        return _maxima(x, adaptive_windows(x.shape[-rank:], out[0].shape), out)

    @lowers(operator("max_pool{}_with_indices_backward"), operator("adaptive_max_pool{}_backward"))
    def max_pool_backward(grad_output: Tensor, x: Tensor, indices: Tensor, **window: object) -> Tensor:
        def planes(tensor: Tensor) -> Tensor:
            return reshape(tensor, (*tensor.shape[:-rank], product(tensor.shape[-rank:])))

        zeros = planes(filled(x.shape, 0, x.dtype))
        return reshape(scatter_add(zeros, -1, planes(indices), planes(grad_output)), x.shape)

    @lowers(operator("avg_pool{}"), operator("avg_pool{}_backward"))
    def average_pool(
        x: Tensor,
        kernel_size: Setting,
        stride: Setting,
        padding: Setting,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: Any,
        out: Result,
        grad_output: Tensor | None = None,
    ) -> Tensor:
        windows = slides(x.shape[-rank:], kernel_size, stride, padding)
        if grad_output is None:
            return _means(x, windows, out, count_include_pad, divisor_override)
        return _spread_evenly(grad_output, x, windows, count_include_pad, divisor_override)

    @lowers(operator("_adaptive_avg_pool{}"))
    def adaptive_average_pool(x: Tensor, output_size: object, out: Result) -> Tensor:
        return _means(x, adaptive_windows(x.shape[-rank:], out.shape), out)

    @lowers(operator("_adaptive_avg_pool{}_backward"))
    def adaptive_average_pool_backward(grad_output: Tensor, x: Tensor) -> Tensor:
        return _spread_evenly(grad_output, x, adaptive_windows(x.shape[-rank:], grad_output.shape))


_register(2)
_register(3)


@lowers(kiln.max_pool_taps)
def max_pool_taps(
    x: Tensor, pooled: Tensor, kernel_size: Setting, stride: Setting, padding: Setting, ceil_mode: bool
) -> Tensor:
    windows = slides(x.shape[-2:], kernel_size, stride, padding)
    return _winner(x, pooled, windows, lambda taps, _: dot(taps, (TAP_RADIX, 1)))


@lowers(kiln.max_pool_backward)
def max_pool_backward_by_taps(
    grad: Tensor,
    taps: Tensor,
    channels_last: bool,
    kernel_size: Setting,
    stride: Setting,
    padding: Setting,
    out: Result,
) -> Tensor:
    def passes(source: Indices, tap: Indices) -> Scalar:
        return apply("eq", cast(taps.at(source), torch.int32), Position(dot(tap, (TAP_RADIX, 1)), torch.int32))

    return _from_windows(out.shape, grad, slides(out.shape[-2:], kernel_size, stride, padding), passes)
