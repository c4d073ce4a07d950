"""Respell the layers whose tactic is to pack. Under `freeze` the packing then moves to the prologue."""

from torch import Tensor
from torch.fx import Node

from ..editor import Editor, rule
from ..layers import LAYERS, Layer, Tactic, layer_of, tactic_of
from ..packing import pack_filters, pack_matrices
from ..primitives import kiln
from ..tracing import Read, emit_traced


def _convolved(layer: Layer, tactic: Tactic, x: Tensor, weight: Tensor) -> Tensor:
    """A 1-D convolution is a 2-D one of height 1."""
    if is_flat := x.ndim == 3:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
    packed = kiln.pack_winograd(weight, tactic.winograd) if tactic.winograd else pack_filters(weight, layer.groups)
    tiling = [tactic.vectors, tactic.row_parts]
    y = kiln.packed_convolution(
        x, packed, layer.filters, *layer.window, layer.groups, layer.has_channels_last, tactic.winograd, tiling
    )
    return y.squeeze(2) if is_flat else y


@rule(*LAYERS, when=lambda node: tactic_of(node).routine == "packed")
def pack_layer(editor: Editor, node: Node) -> Node | None:
    layer, tactic = layer_of(node), tactic_of(node)
    assert layer is not None

    def computed(read: Read) -> Tensor:
        x, weight = read(layer.x), read(layer.weight)
        if layer.is_convolution:
            y = _convolved(layer, tactic, x, weight)
        else:
            y = kiln.packed_matmul(
                x, pack_matrices(weight.t()[None]), layer.filters, [tactic.vectors, tactic.row_parts]
            )
        return y if layer.bias is None else y + read(layer.bias).view(-1, *[1] * (y.ndim - 2))

    return emit_traced(editor, computed, at_any_size=True)


def pack_weights(editor: Editor) -> None:
    editor.apply([pack_layer])
