"""Frozen layers whose weights another library has quantized, as torchao does. They keep their levels and scales.

Left alone, `freeze` would store such a weight as the floats that the graph decodes it to.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..graph.editor import Editor, Rule
from ..graph.frozen import IMPORTED, Frozen
from ..graph.layers import Layer, layer_of
from ..graph.nodes import base_of, first_input
from ..graph.primitives import kiln
from ..graph.tracing import Read, emit_traced
from ..graph.values import is_contiguous, value_of
from ..library import define
from .formats import FORMATS, Format
from .groups import GROUP
from .operators import MAX_INTEGER_DEPTH
from .packing import as_pixels, as_result, cast_rows, gemm
from .quantization.census import note_import, take_census
from .quantization.sites import sites_of, sources_of

aten = torch.ops.aten
_BYTES, _INTEGER_BYTES, _NIBBLES = FORMATS["int8-weights"], FORMATS["int8"], FORMATS["int4-weights"]
_DECODED = "its integers are in a layout that has no kernel here, so it is stored decoded"


def _like_nibbles(levels: Tensor, *rest: object) -> Tensor:
    return levels.new_empty(len(levels), levels.shape[1:].numel() // GROUP * _NIBBLES.group_elements, dtype=torch.uint8)


@define("(Tensor levels, Tensor scales, Tensor offsets) -> Tensor", _like_nibbles)
def affine_nibbles(levels: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """The elements of `levels * scales + offsets`, from [filter, group, level] and [filter, group, 1]."""
    lowest = levels.amin(2, keepdim=True)
    if not _fit_nibbles(levels):
        raise ValueError("A weight that was compiled in 4 bits now has more than 16 levels. Compile the model again.")
    header = torch.cat([scales.float(), offsets.float() + lowest * scales.float()], 2)
    header = header.repeat_interleave(levels.shape[2] // GROUP, 1).contiguous()
    low, high = (levels - lowest).to(torch.uint8).reshape(len(levels), -1, 4, 2, 4).unbind(3)
    return torch.cat([header.view(torch.uint8), (low + 16 * high).flatten(2)], 2).flatten(1)


def _fit_nibbles(levels: Tensor) -> bool:
    return int(levels.max()) - int(levels.min()) < 16


@define(
    "(Tensor packed, int group) -> Tensor",
    lambda packed, group: packed.new_empty(len(packed), packed.shape[1] * 2 // group, group, dtype=torch.int8),
)
def int4pack_levels(packed: Tensor, group: int) -> Tensor:
    """ATen's layout for `_weight_int4pack_mm_for_cpu` depends on the CPU, so that operator is made to read it out."""
    depth = packed.shape[1] * 2
    plain = torch.tensor([1.0, 0.0]).repeat(depth // group, len(packed), 1)
    columns = [
        aten._weight_int4pack_mm_for_cpu(rows, packed, group, plain).char() for rows in torch.eye(depth).split(256)
    ]
    return torch.cat(columns).T.reshape(len(packed), -1, group).contiguous()


class _Affine(NamedTuple):
    """The weight `(levels - zeros) * scales`, whose operands are [filter, group, level] and [filter, group, 1]."""

    levels: Node
    zeros: Node | None
    scales: Node


def _uncast(node: object) -> Node | None:
    """The signed bytes of which the node is a cast."""
    is_cast = isinstance(node, Node) and node.target is aten._to_copy.default
    return first_input(node) if is_cast and value_of(first_input(node)).dtype == torch.int8 else None  # type: ignore[arg-type]


def _affine(layer: Layer) -> _Affine | None:
    product, weight = base_of(layer.weight), value_of(layer.weight)
    if product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2:
        return None
    shape = value_of(product).shape
    is_by_filter = (
        is_contiguous(value_of(product)) and weight.stride() == (1, layer.depth) and shape[0] == layer.filters
    )
    if not is_by_filter or len(shape) != 3 or shape[2] % GROUP or shape.numel() != weight.numel():
        return None
    centred, scales = product.all_input_nodes
    is_moved = centred.target is aten.sub.Tensor and len(centred.all_input_nodes) == 2 and not centred.kwargs
    levels, zeros = centred.all_input_nodes if is_moved else (centred, None)
    by_group = all(value_of(each).shape == (*shape[:2], 1) for each in (scales, zeros) if each)
    found = _uncast(levels)
    return _Affine(found, zeros, scales) if found and by_group and value_of(found).shape == shape else None


class Importer:
    """`inputs` are real tensors, by their positions among the graph's. It `reports` where no quantizer follows."""

    def __init__(self, inputs: Mapping[int, Tensor], reports: bool) -> None:
        self.inputs, self.reports, self.__name__ = inputs, reports, "import_weights"

    def __call__(self, editor: Editor) -> None:
        if all(each.is_floating_point() or each.ndim < 2 for each in self.inputs.values()):
            return
        self.frozen, placeholders = Frozen(editor.graph), editor.graph.find_nodes(op="placeholder")
        self.real = {placeholders[position]: tensor for position, tensor in self.inputs.items()}
        linear = frozenset({aten.mm.default, aten.addmm.default})
        editor.apply(
            [
                Rule("int8_weights", self.cast_bytes, linear),
                Rule("int4_weights", self.decoded_nibbles, linear),
                Rule("int4_weights", self.packed_nibbles, frozenset({aten._weight_int4pack_mm_for_cpu.default})),
                Rule("int8_product", self.integer_product, frozenset({aten._int_mm.default})),
            ]
        )
        for site in sites_of(editor.graph):
            weight = value_of(site.weight)
            note_import(site.sources, weight.numel(), str(weight.dtype).removeprefix("torch."), _DECODED)
        if self.reports and any(IMPORTED in each.meta for each in placeholders):
            editor.choices += take_census(editor.graph, is_quantizing=False).finish()

    def frozen_layer(self, node: Node) -> Layer | None:
        layer = layer_of(node)
        return layer if layer and layer.weight in self.frozen and layer.x not in self.frozen else None

    def cast_bytes(self, editor: Editor, node: Node) -> Node | None:
        if not (layer := self.frozen_layer(node)) or not _uncast(base_of(layer.weight)):
            return None
        _note(layer.weight, _BYTES)

        def computed(read: Read) -> Tensor:
            x, levels = read(layer.x), cast_rows(read(layer.weight).t(), _BYTES)
            y = gemm(layer, _BYTES, as_pixels(x), levels) / _BYTES.decode(torch.ones((), dtype=torch.int8))
            return as_result(layer, y, read(layer.bias) if layer.bias else None, x)

        return emit_traced(editor, computed, at_any_size=True)

    def decoded_nibbles(self, editor: Editor, node: Node) -> Node | None:
        if not (layer := self.frozen_layer(node)) or not (weight := _affine(layer)):
            return None
        if (levels := self.real.get(base_of(weight.levels))) is None or not _fit_nibbles(levels):
            return None
        _note(layer.weight, _NIBBLES)

        def computed(read: Read) -> Tensor:
            x, scales = read(layer.x), read(weight.scales).float()
            offsets = -read(weight.zeros).float() * scales if weight.zeros else torch.zeros_like(scales)
            y = gemm(layer, _NIBBLES, as_pixels(x), kiln.affine_nibbles(read(weight.levels), scales, offsets))
            return as_result(layer, y, read(layer.bias) if layer.bias else None, x)

        return emit_traced(editor, computed, at_any_size=True)

    def packed_nibbles(self, editor: Editor, node: Node) -> Node | None:
        source, packed, ranges = node.all_input_nodes
        if packed not in self.frozen or ranges not in self.frozen:
            return None
        note_import([*sources_of(packed), *sources_of(ranges)], 2 * value_of(packed).numel(), _NIBBLES.name)

        def computed(read: Read) -> Tensor:
            scales, offsets = read(ranges).transpose(0, 1).split(1, 2)
            stored = kiln.affine_nibbles(kiln.int4pack_levels(read(packed), node.args[2]), scales, offsets)
            return _linear(_NIBBLES.name, read(source), _NIBBLES.pack(stored), len(stored)).to(read(source).dtype)

        return emit_traced(editor, computed, at_any_size=True)

    def integer_product(self, editor: Editor, node: Node) -> Node | None:
        source, weight = node.args
        if not isinstance(weight, Node) or weight not in self.frozen or value_of(weight).shape[0] > MAX_INTEGER_DEPTH:
            return None
        _note(weight, _INTEGER_BYTES)

        def computed(read: Read) -> Tensor:
            x, levels = read(source), read(weight).t()  # type: ignore[arg-type]
            panels, shift = _INTEGER_BYTES.pack(_INTEGER_BYTES.padded(levels)), 128 * (x.dtype == torch.int8)
            sums = _linear(_INTEGER_BYTES.name, (x.short() + shift).to(torch.uint8), panels, len(levels))
            return sums - shift * levels.sum(1, dtype=torch.int32)

        return emit_traced(editor, computed, at_any_size=True)


def _note(weight: Node, format: Format) -> None:
    note_import(sources_of(weight), value_of(weight).numel(), format.name)


def _linear(format: str, x: Tensor, panels: Tensor, filters: int) -> Tensor:
    window = [1, 1], [1, 1], [0, 0], [1, 1]
    return kiln.packed_gemm(as_pixels(x), panels, format, filters, *window, 1, 0, [0, 0, 0], None)[0, 0].clone()
