"""Some models take no positions, or not everywhere, and count their tokens instead. In a step, those count rows."""

import torch
from torch.fx import Node

from ...graph.nodes import family_of, first_input
from ...graph.values import is_static, value_of
from .attention import Unservable

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_select, aten.gather, aten.index_put, aten.index_add, aten.scatter, aten.scatter_add)


def count_from(positions: Node) -> None:
    """Replaces each `arange` over the tokens by their positions, unless it picks rows, as a mixture of experts may."""
    graph, rows = positions.graph, str(value_of(positions).shape[0])  # Comparing symbols would add a guard.
    for node in list(graph.nodes):
        if family_of(node) is not aten.arange or str(value_of(node).shape[0]) != rows:
            continue
        if (uses := set(map(_picks_rows, _first_floats(node)))) <= {True}:
            continue
        start, _, step = (0, 0, 1) if len(node.args) == 1 else (*node.args, 1)[:3]
        if True in uses or step != 1 or isinstance(start, Node):
            raise Unservable("it counts its tokens in a way that cannot be told from their positions")
        with graph.inserting_before(node):
            cast = graph.call_function(aten._to_copy.default, (positions,), {"dtype": value_of(node).dtype})
            moved = graph.call_function(aten.add.Tensor, (cast, start))
        for each in cast, moved:
            each.meta["val"] = torch.empty_like(value_of(node))
        node.replace_all_uses_with(moved)
        graph.erase_node(node)


def _first_floats(start: Node) -> list[Node]:
    """Where the integers that come of this node end."""
    seen, pending, found = {start}, [start], []
    while pending:
        node = pending.pop()
        if isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_floating_point():
            found.append(node)
        else:
            pending += (user for user in node.users if user not in seen)
            seen.update(node.users)
    return found


def _picks_rows(node: Node) -> bool:
    """A table of position embeddings has a fixed size."""
    return family_of(node) in _INDEXING and not is_static(value_of(first_input(node)).shape)
