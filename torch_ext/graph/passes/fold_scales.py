"""Fold batch norms, and other frozen scales and shifts of each channel, into the layer before them.

A weight of 16 bits would be rounded a second time. So there a scale is folded only if it is a power of two, and any
other becomes one multiply-add in the layer's epilogue.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..editor import Editor, Rule
from ..frozen import Frozen
from ..layers import PACKED_TYPES, Layer, layer_of
from ..nodes import first_input
from ..primitives import in_type
from ..ties import is_tied
from ..tracing import Read, emit_traced
from ..values import all_equal, is_plain, is_static, known_equal, value_of
from ..views import RESHAPES

aten = torch.ops.aten
Affine = Callable[[Read], tuple[Any, Any]]  # Gives the scale and the shift, either of which may be None.

_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_ARITHMETIC: dict[object, Callable[[Any], tuple[Any, Any]]] = {
    aten.mul.Tensor: lambda other: (other, None),
    aten.div.Tensor: lambda other: (1 / other, None),
    aten.add.Tensor: lambda other: (None, other),
    aten.sub.Tensor: lambda other: (None, -other),
}


class _Folding:
    def __init__(self, frozen: Frozen) -> None:
        self.frozen = frozen

    def batch_norm(self, editor: Editor, node: Node) -> Node | None:
        norm = first_input(node)
        if norm.target is not _BATCH_NORM or node.args[1] != 0 or len(norm.users) > 1:
            return None
        arguments: Any = norm.args
        x, weight, bias, mean, variance, _, eps = arguments
        if not all(each in self.frozen and _is_float(each) for each in norm.all_input_nodes if each is not x):
            return None

        def affine(read: Read) -> tuple[Tensor, Tensor]:
            scale = torch.rsqrt(read(variance).float() + eps)
            scale = scale * read(weight).float() if weight else scale
            shift = read(mean).float() * scale
            return scale, read(bias).float() - shift if bias else -shift

        def alone(read: Read) -> Tensor:
            scale, shift = (each.view(-1, *[1] * (value_of(x).ndim - 2)) for each in affine(read))
            return in_type(read(x).float() * scale + shift, value_of(x).dtype)

        if (found := self.layer_before(x)) and found[1] == 1 and found[0].dtype == torch.float32:
            return self.folded(editor, found[0], x, affine)
        return emit_traced(editor, alone, at_any_size=True) if _is_float(x) else None

    def arithmetic(self, editor: Editor, node: Node) -> Node | None:
        x, other = node.args[:2]
        if x in self.frozen and node.target in (aten.mul.Tensor, aten.add.Tensor):
            x, other = other, x
        if node.kwargs or len(node.args) > 2 or not isinstance(x, Node) or not (found := self.layer_before(x)):
            return None
        layer, dim = found
        if layer.dtype != torch.float32 and not _scales_exactly(node, other):
            return None
        if isinstance(other, Node):
            if (
                other not in self.frozen
                or not _is_float(other)
                or value_of(other).dtype != layer.dtype
                or not _varies_only_along(other, x, dim)
            ):
                return None
        elif not isinstance(other, int | float) or not 1e-6 < abs(other) < 1e6:
            return None
        parts = _ARITHMETIC[node.target]
        return self.folded(
            editor, layer, x, lambda read: parts(read(other).reshape(-1) if isinstance(other, Node) else other)
        )

    def layer_before(self, node: Node) -> tuple[Layer, int] | None:
        """The frozen layer whose only result this is, and the dimension that its filters lie along."""
        source, dim = (first_input(node), value_of(node).ndim - 1) if node.target in RESHAPES else (node, 1)
        layer = layer_of(source) if len(node.users) == len(source.users) == 1 else None
        if (
            layer is None
            or layer.ends
            or layer.x in self.frozen
            or not all(x in self.frozen for x in (layer.weight, layer.bias) if x)
        ):
            return None
        if is_tied(layer):
            return None  # A scaled copy could no longer be shared with the table.
        if source is not node and (layer.is_convolution or dim < 0):
            return None
        return (layer, dim) if known_equal(value_of(node).shape[dim], layer.filters) else None

    def folded(self, editor: Editor, layer: Layer, result: Node, affine: Affine) -> Node | None:
        def computed(read: Read) -> Tensor:
            scale, shift = affine(read)
            weight, bias = read(layer.weight), read(layer.bias) if layer.bias else None
            if scale is not None:
                is_by_filter = layer.is_convolution and isinstance(scale, Tensor)
                weight = weight * (scale.view(-1, *[1] * (weight.ndim - 1)) if is_by_filter else scale)
                bias = None if bias is None else bias * scale
            if shift is not None:
                bias = (weight.new_zeros(layer.filters) if bias is None else bias) + shift
            return layer.applied(read(layer.x), weight, bias)

        new = emit_traced(editor, computed, at_any_size=True)
        return new if new is None or result is layer.node else editor.emit(result.target, new, *result.args[1:])


def _is_float(node: Node) -> bool:
    return is_plain(node) and value_of(node).is_cpu and value_of(node).dtype in PACKED_TYPES


def _scales_exactly(node: Node, factor: object) -> bool:
    """Small enough a power of two to keep float16 in its range."""
    is_number = node.target in (aten.mul.Tensor, aten.div.Tensor) and isinstance(factor, int | float)
    return is_number and math.frexp(factor)[0] == 0.5 and 1 / 16 <= factor <= 16  # type: ignore[arg-type,operator]


def _varies_only_along(operand: Node, x: Node, dim: int) -> bool:
    shape, whole = value_of(operand).shape, value_of(x).shape
    wanted = [size if each == dim else 1 for each, size in enumerate(whole)][len(whole) - len(shape) :]
    return is_static(shape) and len(shape) <= len(whole) and (shape.numel() == 1 or all_equal(shape, wanted))


def fold_scales(editor: Editor) -> None:
    if (frozen := Frozen(editor.graph)).weights:
        folding = _Folding(frozen)
        norms = Rule("fold_batch_norm", folding.batch_norm, frozenset({operator.getitem}))
        editor.apply([norms, Rule("fold_arithmetic", folding.arithmetic, frozenset(_ARITHMETIC))])
