"""Compute each value once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Node

from ..editor import Editor, checkpoint_of
from ..nodes import argument, is_pure, is_uninitialized, written_by
from ..values import is_plain, is_static, value_of
from ..views import RESHAPES

aten = torch.ops.aten


def _freeze(value: Any) -> Hashable:
    if isinstance(value, Node | torch.Tensor):
        return id(value)
    if isinstance(value, list | tuple):
        return tuple(map(_freeze, value))
    # Unlike `==`, the spelling tells 1 from 1.0 from True and 0.0 from -0.0, and finds NaN equal to itself.
    return repr(value)


def _computation(node: Node) -> tuple[object, ...]:
    if node.target in RESHAPES and is_static(shape := value_of(node).shape):
        return node.target, node.args[0], shape
    if node.target is aten.cat.default:
        return node.target, tuple(argument(node, "tensors")), argument(node, "dim") % value_of(node).ndim
    return node.target, _freeze(node.args), _freeze(sorted(node.kwargs.items()))


def _is_mergeable(node: Node) -> bool:
    if node.op != "get_attr" and (not is_pure(node) or is_uninitialized(node)):
        return False
    # Each size that depends on data has a symbol of its own, which other nodes mention.
    if "val" not in node.meta or node.meta.get("unbacked_bindings"):
        return False
    return is_plain(node) or not isinstance(node.meta["val"], torch.Tensor)


def cse(editor: Editor) -> None:
    seen: dict[object, Node] = {}
    writes = 0
    for node in list(editor.graph.nodes):
        writes += bool(written_by(node))
        if not node.users or not _is_mergeable(node):
            continue
        # A read after a write is not the read before it.
        version = writes if writes and any(map(editor.hazards.is_written, node.all_input_nodes)) else 0
        key = _computation(node), version, checkpoint_of(node), node.meta.get("partitioner_tag")
        first = seen.setdefault(key, node)
        if first is not node and not (first.users and editor.replace(node, first, "merge_duplicate")):
            seen[key] = node
