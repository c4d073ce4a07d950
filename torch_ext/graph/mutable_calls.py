"""Custom operators that write. Tracing makes each work on copies, and this gives it the real memory where it can."""

import functools
import operator
from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from ..runtime.calls import call_mutable
from ..torch_compat import MutableCall, mutable_call
from .nodes import is_pure, is_view, leaves_in
from .views import SIMPLE_VIEWS

aten = torch.ops.aten


def write_in_place(graph: Graph) -> None:
    """After the passes, which need the pure form."""
    calls = {node: call for node in graph.nodes if (call := mutable_call(node))}
    places = {node: place for place, node in enumerate(graph.nodes)} if calls else {}
    donated: set[tuple[Node, Node]] = set()  # Calls, each with a base that it may overwrite.
    of_inputs: set[Node] = set()  # The values that an input takes on its way through the calls.
    for node, call in calls.items():
        for base in filter(functools.partial(_is_only_written, call), call.bases):
            if base.op == "placeholder" and (found := _way_back(base, node, calls, places)):
                steps, store = found
                donated.update(steps)
                of_inputs.update((value for _, value in steps), store.all_input_nodes)
                graph.erase_node(store)
            elif base not in of_inputs and _is_temporary(base, calls) and _is_last_use(base, node, places):
                donated.add((node, base))
    for node, call in calls.items():
        copied = [position for position, base in enumerate(call.bases) if (node, base) not in donated]
        node.target, node.kwargs = call_mutable, {}
        node.args = call.operator, call.bases, copied, call.views, call.others


def _is_only_written(call: MutableCall, base: Node) -> bool:
    """A pass may have merged it with an equal operand of the same call."""
    return sum(each is base for each in leaves_in([call.bases, call.others])) == 1


def _is_temporary(node: Node, calls: Mapping[Node, MutableCall]) -> bool:
    """Whether nothing outside the graph can hold its memory."""
    producer = node.args[0] if node.target is operator.getitem else node
    return not is_view(node) and isinstance(producer, Node) and (is_pure(producer) or producer in calls)


def _is_last_use(value: Node, last: Node, places: Mapping[Node, int], ignored: Node | None = None) -> bool:
    """Whether all else that reads its memory comes first. Only views that are lowered are known to the planner."""
    return all(
        places[user] < places[last]
        and (
            not is_view(user)
            or (user.target in SIMPLE_VIEWS and last not in user.users and _is_last_use(user, last, places))
        )
        for user in value.users
        if user not in (last, ignored)
    )


def _way_back(
    source: Node, first: Node, calls: Mapping[Node, MutableCall], places: Mapping[Node, int]
) -> tuple[list[tuple[Node, Node]], Node] | None:
    """The calls that lead from an input to its final value, each with its base, and the copy that stores that value."""
    store = next((user for user in source.users if user.target is aten.copy_.default and user.args[0] is source), None)
    steps: list[tuple[Node, Node]] = []
    call: Node | None = first
    value: Node | None = source
    while (
        store and value and call and _is_only_written(calls[call], value) and _is_last_use(value, call, places, store)
    ):
        steps.append((call, value))
        position = len(call.meta["val"]) - len(calls[call].bases) + calls[call].bases.index(value)
        pieces = [user for user in call.users if user.args[1] == position]
        value = pieces[0] if len(pieces) == 1 else None
        if value and value is store.args[1]:
            return None if _is_returned(value) or store.users else (steps, store)
        call = next(
            (user for user in (value.users if value else ()) if user in calls and value in calls[user].bases), None
        )
    return None


def _is_returned(value: Node) -> bool:
    """The caller would get the input's memory in place of a copy."""
    return any(user.op == "output" or (is_view(user) and _is_returned(user)) for user in value.users)
