"""Convolutions, transposed ones, and the gradients of both."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..ir.contraction import Convolution, ImplicitGemm, WeightGradient, Window
from ..ir.dtypes import HALVES, name_of
from ..ir.index import Index, ceil_divide, hint, product
from ..ir.scalar import Scalar
from ..ir.tensor import CHANNELS_LAST, Buffer, Indices, Tensor, dense_strides, stage_of
from ..targets import Target
from .building import elementwise, filled, fold, read_padded, reduce
from .contractions import leave_to_library, library_reason, operands_of, require_floats, result_of
from .registry import Result, Table, Unsupported, aten
from .views import narrow, permute, reshape

lowers = Table()
_UNROLLED_TAPS = 25
_MAX_PHASES = 16  # Each is a kernel to build.
_MAX_PARTS = 16  # Of all groups together.
_PART_PIXELS = 512  # Fewer would not pay for adding the part's sums to the others.
_PARTIAL_SUMS = 1 << 18  # Elements. A larger result gives threads enough to share without being cut into parts.


def as_planes(tensor: Tensor) -> Tensor:
    """A 1-D convolution is a 2-D one of height 1."""
    return tensor if tensor.rank == 4 else reshape(tensor, (*tensor.shape[:2], 1, tensor.shape[2]))


def windows(
    x: Indices, out: Indices, weight: Indices, stride: Indices, padding: Indices, dilation: Indices
) -> tuple[Window, Window]:
    """From the shapes of a convolution's input, result and weight."""
    if len(x) not in (3, 4):
        raise Unsupported("only 1-D and 2-D convolutions are generated")
    settings = [list(values) * (len(x) - 2) if len(values) == 1 else values for values in (stride, padding, dilation)]
    found = [Window(*values) for values in zip(x[2:], out[2:], weight[2:], *settings)]
    return (found[0] if len(found) == 2 else Window(1, 1, 1, 1, 0, 1)), found[-1]


def convolve(x: Tensor, weight: Tensor, height: Window, width: Window, groups: Index) -> Tensor:
    operands = operands_of(input=as_planes(x), weight=as_planes(weight))
    pixels = height.output * width.output
    problem = Convolution(x.shape[0], weight.shape[0], pixels, operands, groups, x.shape[1], height, width)
    if (
        weight.dtype in HALVES and groups == 1 and x.shape[1] != 1
    ):  # The kernel for depthwise layers takes only float32.
        problem.routine, problem.operand_types = f"convolution_{name_of(weight.dtype)}", {"weight": weight.dtype}
    return reshape(result_of(problem).read(), (x.shape[0], weight.shape[0], height.output, width.output))


def convolve_on_gpu(x: Tensor, weight: Tensor, height: Window, width: Window, groups: Index) -> Tensor:
    """As an implicit GEMM, or for a depthwise layer as a sum at each element."""
    (images, channels, *_), filters, taps = x.shape, weight.shape[0], height.kernel * width.kernel
    if x.dtype == weight.dtype and x.dtype in (torch.float32, *HALVES):
        pixels, patches = (permute(each, CHANNELS_LAST) for each in (x, weight))
        shape = images, height.output, width.output, filters
        if groups == 1:
            operands = {"left": stage_of(pixels), "right": stage_of(patches)}
            sizes: dict[str, Any] = {"images": images, "channels": channels, "height": height, "width": width}
            problem = ImplicitGemm(1, product(shape[:3]), filters, operands, taps * channels, dtype=x.dtype, **sizes)
            return permute(reshape(result_of(problem).read(), shape), (0, 3, 1, 2))
        if groups == channels == filters and isinstance(taps, int) and taps <= _UNROLLED_TAPS:
            return permute(_depthwise(pixels, weight, shape, (height, width)), (0, 3, 1, 2))
    raise Unsupported(library_reason("cuDNN"))


def _depthwise(pixels: Tensor, weight: Tensor, shape: Indices, sides: Sequence[Window]) -> Tensor:
    """The taps are copied with their channels last, so that a thread loads them in vectors as it does the pixels."""
    by_tap = permute(weight, (1, 2, 3, 0))
    taps = Buffer(by_tap.shape, weight.dtype, [stage_of(by_tap)], strides=dense_strides(by_tap.shape), must_store=True)

    def term(at: Indices, tap: Indices) -> Scalar:
        places = (y * side.stride - side.padding + k * side.dilation for side, y, k in zip(sides, at[1:], tap))
        return read_padded(pixels, [at[0], *places, at[3]], 0, (1, 2)) * taps.read().at([0, *tap, at[3]])

    return fold("add", shape, lambda _: [side.kernel for side in sides], term, _UNROLLED_TAPS)


class Phases(NamedTuple):
    """Input positions `first` to `first + size` within each stride, whose gradients are one convolution.

    Tap `t` of that convolution, for the `n`th of these positions, is tap `tap + n - t * step` of the original.
    """

    first: int
    size: int
    window: Window | None  # None where no output reads these positions.
    tap: Index = 0
    step: int = 1


def _phases(window: Window) -> list[Phases]:
    size, output, kernel, stride, padding, dilation = window
    if stride == 1:
        return [Phases(0, 1, Window(output, size, kernel, 1, (kernel - 1) * dilation - padding, dilation), kernel - 1)]
    if not (
        isinstance(kernel, int) and isinstance(stride, int) and isinstance(padding, int) and isinstance(dilation, int)
    ):
        raise Unsupported("its strided window has a symbolic size")
    found: list[Phases] = []
    for phase in range(stride):
        taps = [tap for tap in reversed(range(kernel)) if (phase + padding - tap * dilation) % stride == 0]
        phases = Phases(phase, 1, None)
        if taps:
            step = taps[0] - taps[1] if len(taps) > 1 else stride
            before = (taps[0] * dilation - phase - padding) // stride
            reverse = Window(output, ceil_divide(size, stride), len(taps), 1, before, step * dilation // stride)
            phases = Phases(phase, 1, reverse, taps[0], step)
        if found and found[-1].window == phases.window:
            found[-1] = found[-1]._replace(size=found[-1].size + 1)
        else:
            found.append(phases)
    return found


def _convolve_phases(gradient: Tensor, weight: Tensor, rows: Phases, columns: Phases, groups: Index) -> Tensor:
    """As [image, channel, y, phase of y, x, phase of x]."""
    assert rows.window and columns.window
    filters, channels = weight.shape[0] // groups, (groups, weight.shape[1], rows.size, columns.size)

    def flipped(at: Indices) -> Scalar:
        group, channel, row, column, filter_, y, x = at
        taps = (rows.tap + row - y * rows.step, columns.tap + column - x * columns.step)
        return weight.at([group * filters + filter_, channel, *taps])

    patch = (filters, rows.window.kernel, columns.window.kernel)
    reverse = Tensor((*channels, *patch), weight.dtype, flipped)
    reverse = reshape(reverse, (product(channels), *patch))
    result = convolve(gradient, reverse, rows.window, columns.window, groups)
    images, _, height, width = result.shape
    split = reshape(result, (images, groups * weight.shape[1], rows.size, columns.size, height, width))
    return permute(split, (0, 1, 4, 2, 5, 3))


def convolve_transposed(gradient: Tensor, weight: Tensor, height: Window, width: Window, groups: Index) -> Tensor:
    """The gradient of a convolution's input. With a stride, convolutions of stride 1 fill in turn each phase."""
    gradient, weight = as_planes(gradient), as_planes(weight)
    leading = (gradient.shape[0], groups * weight.shape[1])
    pairs = list(itertools.product(_phases(height), _phases(width)))
    if len(pairs) > _MAX_PHASES:
        raise Unsupported("its stride and dilation split it into too many convolutions")
    if height.stride == width.stride == 1:
        return reshape(_convolve_phases(gradient, weight, *pairs[0], groups), (*leading, height.input, width.input))

    tall, wide = ceil_divide(height.input, height.stride), ceil_divide(width.input, width.stride)
    shape = (*leading, tall, height.stride, wide, width.stride)
    whole = Buffer(shape, torch.float32, strides=dense_strides(shape))
    for rows, columns in pairs:
        if rows.window and columns.window:
            part = _convolve_phases(gradient, weight, rows, columns, groups)
        else:
            part = filled((*leading, tall, rows.size, wide, columns.size), 0, torch.float32)
        stage = stage_of(part)
        stage.indices = tuple(map(operator.add, stage.indices, (0, 0, 0, rows.first, 0, columns.first)))
        whole.stages.append(stage)
    planes = reshape(whole.read(), (*leading, tall * height.stride, wide * width.stride))
    return narrow(narrow(planes, 2, 0, height.input), 3, 0, width.input)


def weight_gradient(x: Tensor, gradient: Tensor, height: Window, width: Window, groups: Index) -> Tensor:
    """As [1, output channel, patch]. The number of parts, and so the result, does not depend on the threads."""
    (images, channels, *_), filters = x.shape, gradient.shape[1]
    patch = channels // groups * height.kernel * width.kernel
    affordable = min(
        hint(images * height.output * width.output) // _PART_PIXELS, _PARTIAL_SUMS // hint(filters * patch)
    )
    parts = 1 << max(min(affordable, _MAX_PARTS // hint(groups)).bit_length() - 1, 0)
    operands = operands_of(input=as_planes(x), gradient=as_planes(gradient))
    sums = result_of(WeightGradient(parts, filters, patch, operands, images, groups, channels, height, width)).read()
    return sums if parts == 1 else reduce("add", sums, [0])


@lowers(aten.convolution)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Indices,
    padding: Indices,
    dilation: Indices,
    transposed: bool,
    output_padding: object,
    groups: Index,
    out: Result,
    on: Target,
) -> Tensor:
    if on.has_libraries and not transposed:
        height, width = windows(x.shape, out.shape, weight.shape, stride, padding, dilation)
        return with_bias(
            reshape(convolve_on_gpu(as_planes(x), as_planes(weight), height, width, groups), out.shape), bias
        )
    leave_to_library(on, "cuDNN")
    wide, narrowed = (out.shape, x.shape) if transposed else (x.shape, out.shape)
    require_floats(on, product((*narrowed, *weight.shape[1:])) if groups == 1 else 0, x, weight, bias)
    height, width = windows(wide, narrowed, weight.shape, stride, padding, dilation)
    result = reshape((convolve_transposed if transposed else convolve)(x, weight, height, width, groups), out.shape)
    return with_bias(result, bias)


def with_bias(result: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return result
    return elementwise(Scalar.__add__, result, reshape(bias, (*bias.shape, *[1] * (result.rank - 2))))


@lowers(aten.convolution_backward)
def convolution_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: object,
    stride: Indices,
    padding: Indices,
    dilation: Indices,
    transposed: bool,
    output_padding: object,
    groups: Index,
    output_mask: Sequence[bool],
    on: Target,
) -> list[Tensor | None]:
    """A transposed convolution is the gradient of an ordinary one, so there the input and the gradient change roles."""
    leave_to_library(on, "cuDNN")
    wide, narrowed = (grad_output, x) if transposed else (x, grad_output)
    require_floats(on, narrowed.elements * product(weight.shape[1:]), grad_output, x, weight)
    height, width = windows(wide.shape, narrowed.shape, weight.shape, stride, padding, dilation)
    results: list[Tensor | None] = [None] * 3
    if output_mask[0]:
        backward = convolve if transposed else convolve_transposed
        results[0] = reshape(backward(grad_output, weight, height, width, groups), x.shape)
    if output_mask[1]:
        results[1] = reshape(weight_gradient(wide, narrowed, height, width, groups), weight.shape)
    if output_mask[2]:
        results[2] = reshape(reduce("add", grad_output, [0, *range(2, x.rank)]), grad_output.shape[1:2])
    return results
