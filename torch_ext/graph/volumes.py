"""3-D convolutions as 2-D ones: each output plane is an image, whose channels are the input planes under the window."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import PACKED_TYPES

aten = torch.ops.aten
_MAX_TAPS = 16  # Along the depth. Each is a term of the input's gradient.


class _Depth(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int

    def tap(self, number: int, outputs: Any) -> tuple[int, Any, Any, int]:
        """The slice of the padded planes that one tap reads."""
        start = number * self.dilation
        return 2, start, start + (outputs - 1) * self.stride + 1, self.stride

    def unfolded(self, x: Tensor, outputs: Any) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 0, self.padding, self.padding)) if self.padding else x
        taps = [aten.slice(padded, *self.tap(number, outputs)).transpose(1, 2) for number in range(self.kernel)]
        return torch.stack(taps, 3).flatten(2, 3).flatten(0, 1)

    def folded(self, images: Tensor, batch: Any, planes: Any) -> Tensor:
        """The sum of what each plane has in all the images. It undoes `unfolded` for gradients."""
        taps = images.unflatten(1, (-1, self.kernel)).unflatten(0, (batch, -1)).transpose(1, 2)
        blank = taps.new_zeros(*taps.shape[:2], planes + 2 * self.padding, *taps.shape[4:])
        terms = [aten.slice_scatter(blank, taps[:, :, :, n], *self.tap(n, taps.shape[2])) for n in range(self.kernel)]
        return sum(terms[1:], terms[0]).narrow(2, self.padding, planes)


def _as_images(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _as_volumes(images: Tensor, batch: Any) -> Tensor:
    return images.unflatten(0, (batch, -1)).transpose(1, 2)


def _split(x: Tensor, weight: Tensor, settings: Sequence[Sequence[int]], groups: int) -> tuple[_Depth, Any] | None:
    """The window's depth, and the rest of the settings. None with channels last, which eager's results would follow."""
    is_plain = x.ndim == 5 and x.is_cpu and x.dtype in PACKED_TYPES
    if not is_plain or not all(each.is_contiguous() or each.stride(4) < each.stride(1) for each in (x, weight)):
        return None
    if x.numel() == 0 or (groups > 1 and weight.shape[1] == 1):  # ATen is faster at depthwise layers.
        return None
    full = [list(each) * (3 // len(each)) for each in settings]
    depth = _Depth(weight.shape[2], *(each[0] for each in full[:3]))
    is_known = all(isinstance(each, int) for each in depth) and depth.kernel <= _MAX_TAPS
    return (depth, [each[1:] for each in full]) if is_known else None


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = settings
    if not (found := _split(x, weight, (stride, padding, dilation, extra), groups)):
        return NotImplemented
    (depth, rest), filters = found, weight.flatten(1, 2)
    reach = (depth.kernel - 1) * depth.dilation + 1 - 2 * depth.padding
    if not transposed:
        images = depth.unfolded(x, (x.shape[2] - reach) // depth.stride + 1)
        return _as_volumes(
            aten.convolution(images, filters, bias, *rest[:3], False, [0, 0], groups), x.shape[0]
        ).contiguous()
    images = aten.convolution(_as_images(x), filters, None, *rest[:3], True, rest[3], groups)
    result = depth.folded(images, x.shape[0], (x.shape[2] - 1) * depth.stride + reach + extra[0])
    return (result if bias is None else result + bias.view(-1, 1, 1, 1)).contiguous()


def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *settings: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups, wanted = settings
    if not (found := _split(x, weight, (stride, padding, dilation, extra), groups)):
        return NotImplemented
    depth, rest = found
    if transposed:
        outer, inner = depth.unfolded(gradient, x.shape[2]), _as_images(x)
    else:
        outer, inner = _as_images(gradient), depth.unfolded(x, gradient.shape[2])
    for_x, for_weight, _ = aten.convolution_backward(
        outer, inner, weight.flatten(1, 2), None, *rest[:3], transposed, rest[3], groups, [*wanted[:2], False]
    )
    if wanted[0]:
        for_x = _as_volumes(for_x, x.shape[0]) if transposed else depth.folded(for_x, x.shape[0], x.shape[2])
    return (
        for_x.contiguous() if wanted[0] else None,
        for_weight.reshape(weight.shape).contiguous() if wanted[1] else None,
        gradient.sum((0, 2, 3, 4)) if wanted[2] else None,
    )
