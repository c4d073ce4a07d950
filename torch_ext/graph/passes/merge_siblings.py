"""Make one product of the frozen linear layers that share an input, such as attention's query, key and value."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Node

from ..editor import Editor
from ..frozen import Frozen
from ..layers import Layer, layer_of
from ..nodes import is_elementwise, move_before
from ..ties import is_tied
from ..tracing import Read, emit_traced
from ..views import RESHAPES

aten = torch.ops.aten


def _has_epilogue(node: Node) -> bool:
    """Elementwise work is free on a product's tiles, but not on a part of them."""
    return any(is_elementwise(user) or (user.target in RESHAPES and _has_epilogue(user)) for user in node.users)


class _Merged:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self.whole: Node | None = None

    def part(self, editor: Editor, node: Node) -> Node | None:
        def product(read: Read) -> torch.Tensor:
            weight = torch.cat([read(layer.weight) for layer in self.layers], 1)
            biases = [read(layer.bias) for layer in self.layers if layer.bias]
            return self.layers[0].applied(read(self.layers[0].x), weight, torch.cat(biases) if biases else None)

        number = [layer.node for layer in self.layers].index(node)
        if number == 0:
            for layer in self.layers:  # The weights of the later ones may be made after the first has run.
                move_before(node, *filter(None, (layer.weight, layer.bias)))
            self.whole = emit_traced(editor, product)
        if self.whole is None:
            return None
        start = sum(layer.filters for layer in self.layers[:number])
        columns = editor.emit(aten.slice.Tensor, self.whole, 1, start, start + self.layers[number].filters)
        return editor.emit(aten.clone.default, columns, memory_format=torch.contiguous_format)


def merge_siblings(editor: Editor) -> None:
    frozen = Frozen(editor.graph)
    families: dict[tuple[Node, bool], list[Node]] = defaultdict(list)
    for layer in filter(None, map(layer_of, editor.graph.nodes if frozen.weights else ())):
        is_frozen = all(each in frozen for each in (layer.weight, layer.bias) if each) and layer.x not in frozen
        is_free = not (
            _has_epilogue(layer.node) or editor.hazards.escapes(layer.node) or editor.hazards.is_written(layer.x)
        )
        if is_frozen and is_free and layer.is_linear and not is_tied(layer):  # A table could not share a merged weight.
            families[layer.x, layer.bias is None].append(layer.node)
    for nodes in (nodes for nodes in families.values() if len(nodes) > 1):
        merged = _Merged(list(filter(None, map(layer_of, nodes))))
        for node in nodes:
            if not editor.attempt("merge_linear_layers", node, merged.part):
                break
