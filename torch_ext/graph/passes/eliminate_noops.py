"""Remove operators that give back their input, and collapse chains of views."""

import operator

import torch
from torch.fx import Node

from ..editor import Editor, rule
from ..nodes import argument, first_input, is_random
from ..values import same_elements, same_strides, same_type, value_of
from ..views import PERMUTES, RESHAPES, SIMPLE_VIEWS, SQUEEZES, permutation_of

aten = torch.ops.aten

_LONGEST_CHAIN = 8


@rule(*SIMPLE_VIEWS)
def identity_view(editor: Editor, node: Node) -> Node | None:
    """A view that addresses the same elements as a tensor further up its chain is that tensor."""
    value, source, found = value_of(node), node, None
    for _ in range(_LONGEST_CHAIN):
        if source.target not in SIMPLE_VIEWS:
            break
        source = first_input(source)
        if same_elements(value, value_of(source)):
            found = source
    return found


@rule(*RESHAPES)
def merge_reshapes(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    if inner.target not in RESHAPES | SQUEEZES:
        return None
    return editor.emit(node.target, first_input(inner), argument(node, "size"))


@rule(*PERMUTES)
def merge_permutes(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    if inner.target not in PERMUTES:
        return None
    first = permutation_of(inner)
    return editor.emit(aten.permute.default, first_input(inner), [first[dim] for dim in permutation_of(node)])


@rule(aten.expand.default)
def merge_expands(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    return editor.broadcast(first_input(inner), node) if inner.target is aten.expand.default else None


@rule(aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default)
def identity_copy(editor: Editor, node: Node) -> Node | None:
    """A copy into other strides stays: it was made for the speed of what reads it."""
    source = first_input(node)
    unchanged = same_type(value_of(node), value_of(source)) and same_strides(value_of(node), value_of(source))
    return source if unchanged and not argument(node, "pin_memory") else None


@rule(aten.constant_pad_nd.default)
def empty_padding(editor: Editor, node: Node) -> Node | None:
    return first_input(node) if all(amount == 0 for amount in argument(node, "pad")) else None


@rule(aten.repeat.default)
def single_repeat(editor: Editor, node: Node) -> Node | None:
    once = all(count == 1 for count in argument(node, "repeats"))
    return editor.broadcast(first_input(node), node) if once else None


@rule(aten.cat.default)
def single_cat(editor: Editor, node: Node) -> Node | None:
    parts = argument(node, "tensors")
    return parts[0] if len(parts) == 1 else None


@rule(operator.getitem)
def idle_dropout(editor: Editor, node: Node) -> Node | None:
    dropout = first_input(node)
    if dropout.target is not aten.native_dropout.default or is_random(dropout):
        return None
    return first_input(dropout) if node.args[1] == 0 else editor.emit_full(node, True)


RULES = (
    identity_view,
    merge_reshapes,
    merge_permutes,
    merge_expands,
    identity_copy,
    empty_padding,
    single_repeat,
    single_cat,
    idle_dropout,
)


def eliminate_noops(editor: Editor) -> None:
    editor.apply(RULES)
