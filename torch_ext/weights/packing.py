"""Rewrites a layer as a GEMM over packed weights. Under `freeze` the packing then moves to the prologue."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from ..graph.editor import Editor, Rule
from ..graph.frozen import Frozen
from ..graph.layers import LAYERS, PACKED_TYPES, PANEL, Layer, Tactic, layer_of, tactic_of
from ..graph.nodes import argument, first_input, move_before
from ..graph.pipeline import Pass
from ..graph.primitives import in_type, kiln
from ..graph.ties import forms_of, origin_of, tied_layer
from ..graph.tracing import Read, emit_traced
from ..graph.values import value_of
from ..graph.views import PERMUTES, RESHAPES
from ..targets import Target
from . import operators  # noqa: F401  It defines those that are called here.
from .formats import FORMATS, TINY, Format

_COMPARED_ROWS = 256
_ROWS_TO_PACK = range(8, 129)
_PIXELS_FOR_PAIRS = 512  # Packing pairs takes longer than packing float32.
_LARGEST_TRANSFORMED = 2.0**14  # Winograd's weights are scaled to this in float16, well inside its range.


def float_format(dtype: torch.dtype, target: Target) -> Format:
    if dtype == torch.bfloat16:
        return FORMATS["bfloat16-pairs" if "bfloat16" in target.half_products else "bfloat16"]
    return FORMATS["float16" if dtype == torch.float16 else "float32"]


def filter_rows(layer: Layer, weight: Tensor, format: Format) -> Tensor:
    """A row for each filter, of every expert. A convolution's runs over y, x and channels."""
    if not layer.is_convolution:
        return weight.mT.flatten(0, -2)
    taps = weight.movedim(1, -1)
    spare = -taps.shape[-1] % (4 // format.activations.itemsize)  # A pixel's channels fill whole words.
    return (F.pad(taps, (0, spare)) if spare else taps).flatten(1)


def cast_rows(rows: Tensor, format: Format) -> Tensor:
    return format.padded(rows.to(format.storage))


def as_pixels(x: Tensor) -> Tensor:
    """As [image, y, x, channel]. A matrix is one row of pixels, and a 1-D convolution has a height of 1."""
    return x[None, None] if x.ndim == 2 else (x if x.ndim == 4 else x.unsqueeze(2)).permute(0, 2, 3, 1)


def gemm(
    layer: Layer,
    format: Format,
    pixels: Tensor,
    stored: Tensor,
    ends: Tensor | None = None,
    zero: int = 0,
    tactic: Tactic = Tactic(),  # noqa: B008  It is frozen.
) -> Tensor:
    """The sums, with channels last, by the filters' elements `stored`."""
    panels = format.pack(stored, 1 if layer.is_depthwise else layer.groups * layer.experts)
    pixels = pixels.bfloat16() if format.activations == torch.bfloat16 else pixels
    choices = [tactic.winograd, tactic.vectors, tactic.row_parts]
    return kiln.packed_gemm(
        pixels, panels, format.name, len(stored) // layer.experts, *layer.window, layer.groups, zero, choices, ends
    )


def as_result(layer: Layer, y: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    """From float32 sums with channels last, to the type of `like` and the strides of the layer's result."""
    y = in_type(y if bias is None else y + bias.float(), like.dtype)
    if not layer.is_convolution:
        return y[0, 0].clone()  # These copies are fused away.
    y = y.permute(0, 3, 1, 2) if len(layer.kernel) == 2 else y[:, 0].transpose(1, 2)
    return y.clone(memory_format=torch.channels_last if layer.has_channels_last else torch.contiguous_format)


def rows_of_panels(format: Format, stored: Tensor, ids: Tensor) -> Tensor:
    """Looks `ids` up in the packed form of `stored`, so that a table and the layer tied to it share one copy."""
    ids = torch.embedding(torch.arange(len(stored), device=ids.device)[:, None], ids)[..., 0]  # It checks the ids.
    return format.pack(stored).transpose(1, 2)[ids // PANEL, ids % PANEL].flatten(-2)


class _Packing:
    def __init__(self, target: Target, frozen: Frozen, fixed: Mapping[Node, Tensor]) -> None:
        self.target, self.frozen, self.fixed = target, frozen, fixed

    def is_exact_in(self, dtype: torch.dtype, weight: Node) -> bool:
        """As the weights of a 16-bit checkpoint are, when it is loaded in float32."""
        if (own := value_of(weight).dtype) == dtype or (dtype == torch.float32 and own in PACKED_TYPES):
            return True
        if weight in self.fixed:
            rows = self.fixed[weight].detach().split(_COMPARED_ROWS)
            return all(each.to(dtype).to(each.dtype).equal(each) for each in rows)
        only_moves = weight.target in (*PERMUTES, *RESHAPES, torch.ops.aten.cat.default)
        is_widened = weight.target is torch.ops.aten._to_copy.default and own == torch.float32
        return (only_moves or is_widened) and all(self.is_exact_in(dtype, each) for each in weight.all_input_nodes)

    def multiplies_pairs(self, layer: Layer) -> bool:
        return layer.dtype == torch.bfloat16 and "bfloat16" in self.target.half_products

    def tactic_for(self, layer: Layer) -> Tactic:
        """Winograd's method works in float32, and saves less than AMX gains."""
        is_on_tiles = self.target.has_tiles and self.multiplies_pairs(layer)
        return replace(tactic_of(layer.node), winograd=0) if is_on_tiles else tactic_of(layer.node)

    def format_of(self, layer: Layer) -> Format:
        """A depthwise layer's few weights gain nothing from 16 bits, and a copy that lasts one call seldom does."""
        repays_copy = self.multiplies_pairs(layer) and layer.pixels >= _PIXELS_FOR_PAIRS
        if not (layer.weight in self.frozen or repays_copy) or layer.is_depthwise:
            return FORMATS["float32"]
        if layer.dtype == torch.float32:
            halves = (FORMATS["float16"], FORMATS["bfloat16"]) if not layer.is_convolution else ()
            return next((each for each in halves if self.is_exact_in(each.storage, layer.weight)), FORMATS["float32"])
        if self.tactic_for(layer).winograd:
            return FORMATS["float16"]  # The transforms magnify rounding, for which bfloat16 has too few digits.
        format = float_format(layer.dtype, self.target)
        fills_words = layer.groups == 1 or layer.channels // layer.groups % 2 == 0
        return format if fills_words else FORMATS["bfloat16" if layer.dtype == torch.bfloat16 else "float16"]

    def layer(self, editor: Editor, node: Node) -> Node | None:
        layer = layer_of(node)
        assert layer is not None
        format, tactic = self.format_of(layer), self.tactic_for(layer)

        def computed(read: Read) -> Tensor:
            x, weight, bias, ends = layer.operands(read)
            rows = (
                kiln.winograd_filters(weight, tactic.winograd)
                if tactic.winograd
                else filter_rows(layer, weight, format)
            )
            scales = None
            if tactic.winograd and format.storage == torch.float16:
                scales = rows.abs().amax(1).clamp(min=TINY) / _LARGEST_TRANSFORMED
                rows = rows / scales[:, None]
            y = gemm(layer, format, as_pixels(x), cast_rows(rows, format), ends, tactic=tactic)
            return as_result(layer, y if scales is None else y * scales, bias, x)

        return emit_traced(editor, computed, at_any_size=True)

    def live_linear(self, editor: Editor, node: Node) -> Node | None:
        """One operand is read as plain rows. So weights stay where they lie, and the few activations are packed."""
        layer = layer_of(node)
        if not (layer and layer.is_linear and self.multiplies_pairs(layer)) or tactic_of(node).routine != "plain":
            return None
        rows, weight = value_of(layer.x).shape[0], value_of(layer.weight)
        lies_in_rows = layer.depth % 2 == 0 and weight.stride() == (1, layer.depth)
        if not (lies_in_rows and isinstance(rows, int) and rows in _ROWS_TO_PACK and layer.filters >= rows):
            return None
        format = FORMATS["bfloat16-pairs"]

        def computed(read: Read) -> Tensor:
            x, weight, bias, _ = layer.operands(read)
            sums = kiln.packed_gemm(
                as_pixels(weight.t()), format.pack(x), format.name, rows, *layer.window, 1, 0, [0] * 3, None
            )
            y = sums[0, 0].t().clone(memory_format=torch.contiguous_format)
            return as_result(layer, y[None, None], bias, x)

        return emit_traced(editor, computed, at_any_size=True)

    def tied_table(self, editor: Editor, node: Node) -> Node | None:
        """Only for a program. A live model keeps its own table in any case, whose rows are quicker to read."""
        layer = tied_layer(first_input(node)) if self.fixed else None
        if not layer or tactic_of(layer.node).routine != "packed":
            return None
        format, (origin, _) = self.format_of(layer), origin_of(layer.weight)
        types = {format.storage, *(value_of(each).dtype for each in forms_of(origin))}
        if not all(self.is_exact_in(dtype, origin) for dtype in types):  # Autocast rounds the layer's weight alone.
            return None
        move_before(node, layer.weight)

        def computed(read: Read) -> Tensor:
            stored = cast_rows(filter_rows(layer, read(layer.weight), format), format)
            rows = rows_of_panels(format, stored, read(argument(node, "indices")))
            return rows[..., : layer.depth].to(value_of(node).dtype, copy=True)

        return emit_traced(editor, computed, at_any_size=True)


def packer(target: Target, fixed: Mapping[int, Tensor]) -> Pass:
    """`fixed` are weights that can never change, by their positions among the graph's inputs."""

    def pack_weights(editor: Editor) -> None:
        inputs = editor.graph.find_nodes(op="placeholder")
        packing = _Packing(target, Frozen(editor.graph), {inputs[n]: weight for n, weight in fixed.items()})
        editor.apply([Rule("share_table", packing.tied_table, frozenset({torch.ops.aten.embedding.default}))])
        editor.apply([Rule("pack_layer", packing.layer, frozenset(LAYERS), lambda x: tactic_of(x).routine == "packed")])
        editor.apply([Rule("pack_activations", packing.live_linear, frozenset(LAYERS))])

    return pack_weights
