"""Computes a sparse matrix's values column by column where only a product with its transpose reads them.

They then come in the order in which that product needs them, and the two can be one kernel.
"""

from torch.fx import Node

from ...sparsity.operators import kiln
from ...sparsity.pattern import Pattern
from ..editor import Editor, rule
from ..nodes import argument, first_input, is_elementwise
from ..values import all_equal, is_plain, value_of

_REORDER = kiln.by_columns.default
_DEEPEST = 16


def follow_columns(editor: Editor) -> None:
    editor.apply([reorder_operands], editor.graph.find_nodes(op="call_function", target=_REORDER))


def _operands_by_entry(node: Node) -> list[Node]:
    if node.target is kiln.sampled_product.default:
        return [each for each in node.args[2:] if isinstance(each, Node)]
    return [
        each
        for each in node.all_input_nodes
        if is_plain(each) and all_equal(value_of(each).shape, value_of(node).shape)
    ]


def _owns_a_product(node: Node, depth: int = 0) -> bool:
    if len(node.users) > 1 or depth > _DEEPEST:
        return False
    if node.target is kiln.sampled_product.default:
        return True
    return is_elementwise(node) and any(_owns_a_product(each, depth + 1) for each in _operands_by_entry(node))


@rule(_REORDER)
def reorder_operands(editor: Editor, node: Node) -> Node | None:
    if not _owns_a_product(source := first_input(node)):
        return None
    pattern = dict(zip(Pattern._fields, argument(node, "pattern")))
    at_hand = {pattern[side]: pattern[f"ordered_{side}"] for side in ("rows", "columns")}
    reordered = {
        each: at_hand.get(each) or editor.emit(_REORDER, each, node.args[1]) for each in _operands_by_entry(source)
    }
    return editor.emit_again(source, reordered)
