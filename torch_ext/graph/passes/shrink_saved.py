"""Gives the backward pass smaller things to keep. These patterns occur only in a joint forward-backward graph."""

import operator

import torch
from torch.fx import Node

from ..editor import Editor, rule
from ..literals import uniform_value
from ..nodes import argument, first_input
from ..primitives import NO_TAP, kiln
from ..values import is_contiguous, value_of
from ..views import ALIASES

aten = torch.ops.aten
_WINDOW = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
_WIDEST_WINDOW = 5


def shrink_saved(editor: Editor) -> None:
    editor.apply([pool_indices_to_taps, relu_mask_into_taps])


def _pair(setting: int | list[int]) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return [values[0], values[-1]]


def _result(call: Node, position: int) -> Node | None:
    return next((user for user in call.users if user.target is operator.getitem and user.args[1] == position), None)


@rule(aten.max_pool2d_with_indices_backward.default)
def pool_indices_to_taps(editor: Editor, node: Node) -> Node | None:
    """ATen keeps the whole input and 64-bit indices; a byte for each window is enough."""
    x, indices, result = argument(node, "self"), argument(node, "indices"), value_of(node)
    pool = first_input(indices) if indices.target is operator.getitem else None
    if pool is None or pool.target is not aten.max_pool2d_with_indices.default or not (result.is_cpu or result.is_cuda):
        return None
    kernel, stride, padding, dilation, ceil_mode = (argument(pool, name) for name in _WINDOW)
    window = [_pair(setting) for setting in (kernel, stride or kernel, padding)]
    is_small = all(isinstance(value, int) and value <= _WIDEST_WINDOW for pair in window for value in pair)
    pooled = _result(pool, 0)
    if pooled is None or not is_small or _pair(dilation) != [1, 1]:
        return None
    size = [n if isinstance(n, int) else editor.emit(aten.sym_size.int, x, dim) for dim, n in enumerate(result.shape)]
    taps = editor.emit(kiln.max_pool_taps.default, first_input(pool), pooled, *window, ceil_mode)
    channels_last = result.dim() == 4 and not is_contiguous(result)
    return editor.emit(kiln.max_pool_backward.default, first_input(node), taps, size, channels_last, *window)


@rule(aten.where.self)
def relu_mask_into_taps(editor: Editor, node: Node) -> Node | None:
    """Only a window's maximum gets a gradient, so the mask of a ReLU before the pooling follows from the maxima."""
    mask, zero, spread = (argument(node, name) for name in ("condition", "self", "other"))
    if spread.target is not kiln.max_pool_backward.default or mask.target is not aten.le.Scalar:
        return None
    taps = argument(spread, "taps")
    if taps.target is not kiln.max_pool_taps.default or repr(uniform_value(zero)) not in ("0", "0.0"):
        return None
    if _without_aliases(first_input(mask)) is not _without_aliases(first_input(taps)):
        return None
    is_blocked = editor.emit(aten.le.Scalar, argument(taps, "pooled"), mask.args[1])
    open_taps = editor.emit(aten.masked_fill.Scalar, taps, is_blocked, NO_TAP)
    return editor.emit(spread.target, spread.args[0], open_taps, *spread.args[2:])


def _without_aliases(node: Node) -> Node:
    while node.target in ALIASES:
        node = first_input(node)
    return node
