"""Remove what nobody reads: values without users, and stores that are overwritten or change nothing."""

import torch
from torch.fx import Node

from ..editor import Editor, is_dead, rule
from ..nodes import argument, base_of, first_input, is_pure, is_view, written_by
from ..values import all_equal, is_plain, value_of
from ..views import dim_of

aten = torch.ops.aten

# Each store into part of a tensor, with the view that reads that part.
_READERS: dict[object, object] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


def _region(node: Node) -> tuple[object, ...]:
    """The part of its first argument that a slice, a select or one of their stores addresses."""
    bounds = argument(node, "index"), argument(node, "start") or 0, argument(node, "end"), argument(node, "step")
    return _READERS.get(node.target, node.target), dim_of(node), *bounds


@rule(*_READERS)
def overwritten_scatter(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    if inner.target is not node.target or _region(inner) != _region(node):
        return None
    return editor.emit(node.target, first_input(inner), *node.args[1:], **node.kwargs)


@rule(*_READERS)
def idle_scatter(editor: Editor, node: Node) -> Node | None:
    """Storing a part back where it was read changes nothing, and storing over the whole leaves nothing."""
    whole, part = first_input(node), argument(node, "src")
    if part.target is _READERS[node.target] and first_input(part) is whole and _region(part) == _region(node):
        return whole
    return part if all_equal(value_of(part).shape, value_of(whole).shape) else None


@rule(*_READERS.values())
def read_of_scatter(editor: Editor, node: Node) -> Node | None:
    store = first_input(node)
    return argument(store, "src") if store.target in _READERS and _region(store) == _region(node) else None


@rule(aten.copy.default)
def overwritten_copy(editor: Editor, node: Node) -> Node | None:
    """A functional copy takes only the layout of its destination, never the values."""
    inner = first_input(node)
    if inner.target is not aten.copy.default or not is_plain(first_input(inner)):
        return None
    return editor.emit(aten.copy.default, first_input(inner), *node.args[1:], **node.kwargs)


@rule(aten.copy.default)
def forward_copy(editor: Editor, node: Node) -> Node | None:
    source = argument(node, "src")
    if not isinstance(source, Node) or not is_plain(source) or value_of(source).ndim > value_of(node).ndim:
        return None
    return editor.broadcast(source, node)


def _is_write_to_input(node: Node) -> bool:
    return node.target is aten.copy_.default and first_input(node).op == "placeholder"


def _remove_idle_writes(editor: Editor) -> None:
    """Remove a write of an input onto itself, or of a copy of it while nothing has been written."""
    untouched = True
    for node in list(editor.graph.nodes):
        if _is_write_to_input(node) and not node.users and isinstance(source := node.args[1], Node):
            original = first_input(source) if untouched and source.target is aten.clone.default else source
            if original is node.args[0]:
                editor.erase(node)
                editor.rewrites["idle_write"] += 1
                continue
        untouched = untouched and not written_by(node)


def _remove_overwritten_writes(editor: Editor) -> None:
    unread: dict[Node, Node] = {}  # For each input, the write that nothing has looked at since.
    for node in list(editor.graph.nodes):
        if _is_write_to_input(node):
            if node.users:
                return  # From here on the input can be read under another name.
            if isinstance(node.args[1], Node):
                unread.pop(base_of(node.args[1]), None)
            earlier = unread.get(first_input(node))
            if earlier and earlier.meta.get("partitioner_tag") == node.meta.get("partitioner_tag"):
                editor.erase(earlier)
                editor.rewrites["overwritten_write"] += 1
            unread[first_input(node)] = node
        elif unread and not is_pure(node):
            unread.clear()
        elif unread and not is_view(node):
            for source in node.all_input_nodes:
                unread.pop(base_of(source), None)


def _remove_dead_values(editor: Editor) -> None:
    """Random draws stay even if unused, so that later ones do not depend on what was optimized away."""
    before = len(editor.graph.nodes)
    for node in [node for node in editor.graph.nodes if is_dead(node)]:
        editor.erase(node)
    if removed := before - len(editor.graph.nodes):
        editor.rewrites["dead_value"] += removed


RULES = (overwritten_scatter, idle_scatter, read_of_scatter, overwritten_copy, forward_copy)


def dce(editor: Editor) -> None:
    _remove_dead_values(editor)
    editor.apply(RULES)
    _remove_idle_writes(editor)
    _remove_overwritten_writes(editor)
