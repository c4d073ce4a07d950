"""Which values stay the same from call to call, under `freeze`."""

from collections.abc import Collection

from torch.fx import Graph, Node

from .nodes import is_pure, is_uninitialized, written_nodes
from .values import is_plain, is_static, value_of

# In a placeholder's meta.
_MARK = "is_frozen"
WEIGHT_NAME = "weight_name"  # Its path in the model.
IMPORTED = "imported"  # What became of another library's integer levels. It is None on their scales.
IN_BODY = "in_body"  # A branch or loop takes it as a weight of its own.


def mark_frozen(graph: Graph, positions: Collection[int]) -> None:
    """Of these inputs, those that the graph does not write to."""
    written = written_nodes(graph.nodes)
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        if position in positions and node not in written and is_plain(node):
            node.meta[_MARK] = is_static((*value_of(node).shape, *value_of(node).stride()))


class Frozen:
    """The marked inputs, the constants, and all that is computed from those alone. Empty if nothing is marked."""

    def __init__(self, graph: Graph) -> None:
        self.weights = [node for node in graph.find_nodes(op="placeholder") if node.meta.get(_MARK)]
        self._known = dict.fromkeys(self.weights, True)
        self._written = written_nodes(graph.nodes)
        for node in graph.nodes if self.weights else ():
            self._decide(node)

    def __contains__(self, node: object) -> bool:
        return bool(self.weights) and isinstance(node, Node) and self._decide(node)

    def _decide(self, node: Node) -> bool:
        if node not in self._known:
            is_computed = is_pure(node) and not is_uninitialized(node) and all(map(self._decide, node.all_input_nodes))
            is_constant = node.op == "get_attr" and is_plain(node)
            self._known[node] = (is_computed or is_constant) and node not in self._written
        return self._known[node]
