"""Rules that spare transposing copies. The sparse routines want a factor's rows contiguous, however it is held."""

import torch
from torch.fx import Node

from ..backgrounds import is_elementwise_matrix, transposed_source
from ..editor import Editor, rule
from ..nodes import first_input
from ..values import all_equal, is_contiguous, is_plain, value_of

aten = torch.ops.aten


def _turned_from(node: Node) -> Node | None:
    """The contiguous matrix of which the node is a contiguous transposed copy."""
    source = transposed_source(first_input(node)) if node.target is aten.clone.default and is_plain(node) else None
    return source if source and is_contiguous(value_of(source)) and is_contiguous(value_of(node)) else None


def _turn(editor: Editor, matrix: Node) -> Node:
    turned = editor.emit(aten.permute.default, matrix, [1, 0])
    return editor.emit(aten.clone.default, turned, memory_format=torch.contiguous_format)


@rule(aten.clone.default)
def turn_twice(editor: Editor, node: Node) -> Node | None:
    return (source := _turned_from(node)) and _turned_from(source)


def spare_turns(editor: Editor) -> None:
    given = set(editor.graph.nodes)  # What has been turned once must not be turned back.
    editor.apply([turn_twice, rule(when=lambda node: node in given and is_elementwise_matrix(node))(turn_last)])


def turn_last(editor: Editor, node: Node) -> Node | None:
    """Works in the layout that a product came in, if the other operands are at hand in that layout too."""
    tensors = [source for source in node.all_input_nodes if is_plain(source) and value_of(source).dim()]
    if node.target is aten.clone.default or not any(_turned_from(x) and len(x.users) == 1 for x in tensors):
        return None
    turned = {}
    for source in tensors:
        if original := _turned_from(source):
            turned[source] = original
        elif not all_equal(value_of(source).shape, value_of(node).shape):
            matrix = source if value_of(source).dim() == 2 else editor.emit(aten.unsqueeze.default, source, 0)
            turned[source] = editor.emit(aten.permute.default, matrix, [1, 0])
        elif any(_turned_from(copy) is source and copy not in tensors for view in source.users for copy in view.users):
            turned[source] = _turn(editor, source)
        else:
            return None
    return _turn(editor, editor.emit_again(node, turned))
