"""Multiplies a few rows by live low-bit weights as it decodes them, where a GEMM would need the whole matrix stored."""

import functools

import torch
from torch.fx import Node

from ..algebra.cost import stored_bytes
from ..editor import Editor, Rule
from ..frozen import Frozen
from ..layers import Layer, layer_of
from ..nodes import is_elementwise, is_view
from ..primitives import in_type, kiln
from ..tracing import Read, emit_traced
from ..values import is_plain, is_static, known_equal, value_of

aten = torch.ops.aten
_MAX_ROWS = 8  # With more, their sums no longer fit the registers.
_MIN_WEIGHTS = 1 << 14  # A smaller matrix is decoded into the nearest caches.
_MIN_DEPTH = 64  # Below it, adding up each sum's lanes takes longer than the products.
_MAX_PACKED = 16  # Weights in one stored element, as of 2 bits in an int32.
_DECODING = (aten._to_copy.default, aten.cat.default, aten.stack.default)


def _stored_parts(weight: Node) -> list[Node]:
    """What it is decoded from: levels, scales and zero points."""
    seen, pending, parts = {weight}, [weight], []
    while pending:
        node = pending.pop()
        if is_view(node) or is_elementwise(node) or node.target in _DECODING:
            pending += (fresh := [each for each in node.all_input_nodes if each not in seen])
            seen.update(fresh)
        elif is_plain(node):
            parts.append(node)
    return parts


def _is_decoded(layer: Layer) -> bool:
    """Whether the weight is large, has no other reader, and is computed elementwise from fewer bytes."""
    node, size = layer.weight, layer.filters * layer.depth
    while len(node.users) == 1 and is_view(node):
        node = node.all_input_nodes[0]
    if len(node.users) > 1 or size < _MIN_WEIGHTS or layer.depth < _MIN_DEPTH:
        return False
    if node in (parts := _stored_parts(node)) or not all(is_static(value_of(each).shape) for each in parts):
        return False
    has_levels = any(value_of(each).numel() * _MAX_PACKED >= size for each in parts)
    return has_levels and sum(map(stored_bytes, parts)) < size * layer.dtype.itemsize


def _has_few_rows(layer: Layer) -> bool:
    """Where filters are columns, the sums of several rows would not share a loop."""
    rows, is_by_filter = value_of(layer.x).shape[0], known_equal(value_of(layer.weight).stride(0), 1)
    return isinstance(rows, int) and rows <= (_MAX_ROWS if is_by_filter else 1)


def _fused(frozen: Frozen, editor: Editor, node: Node) -> Node | None:
    if not ((layer := layer_of(node)) and _has_few_rows(layer) and _is_decoded(layer)) or layer.weight in frozen:
        return None

    def computed(read: Read) -> torch.Tensor:
        x, weight, bias, _ = layer.operands(read)
        sums = kiln.dot_rows(x.float(), weight.t())
        return in_type(sums if bias is None else sums + bias.float(), layer.dtype)

    return emit_traced(editor, computed)


def fuse_decoding(editor: Editor) -> None:
    if not editor.hazards.is_joint:  # The backward pass needs the matrix too.
        fused = functools.partial(_fused, Frozen(editor.graph))
        editor.apply([Rule("fuse_decoding", fused, frozenset({aten.mm.default, aten.addmm.default}))])
