"""Applying rewrites. A rule says which values are equal; the editor decides whether the swap could be noticed."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..torch_compat import FakeTensorMode
from .hazards import Hazards
from .literals import Number
from .nodes import base_of, is_pure, is_view
from .restride import restride
from .values import (
    Size,
    all_equal,
    fake_mode_of,
    has_plain_operands,
    infer,
    is_contiguous,
    is_plain,
    known_equal,
    same_type,
    set_value,
    value_of,
)

aten = torch.ops.aten

# What a node's meta says about its own result, which a new node must not inherit.
_OWN_META = frozenset({"val", "example_value", "eager_input_vals", "unbacked_bindings"})
_COPIES = frozenset({aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default})
# Rules also run on what rules emit; this bounds the rewrites of one sweep, for each node of the graph.
_REWRITES_PER_NODE = 8

RuleFunction = Callable[["Editor", Node], Node | None]


@dataclass(frozen=True)
class Rule:
    """A function that gives a node of equal value for a call of one of `targets` (any, if empty), or None."""

    name: str
    targets: frozenset[object]
    function: RuleFunction


def rule(*targets: object) -> Callable[[RuleFunction], Rule]:
    return lambda function: Rule(function.__name__, frozenset(targets), function)


def checkpoint_of(node: Node) -> tuple[object, ...]:
    """What the partitioner has been told to do with the node. Work never moves between nodes that differ in it."""
    tag = node.meta.get("partitioner_tag", "")
    return node.meta.get("recompute"), node.meta.get("ac_graph_id"), tag if tag.startswith("must_be") else None


class Editor:
    """One pass's access to a graph. It counts the rewrites by rule."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.graph = module.graph
        self.rewrites: Counter[str] = Counter()
        self._erased: set[Node] = set()
        self._emitted: list[Node] = []
        self._current: Node | None = None

    @cached_property
    def hazards(self) -> Hazards:
        return Hazards(self.graph)

    @cached_property
    def fake_mode(self) -> FakeTensorMode:
        return fake_mode_of(self.graph)

    def apply(self, rules: Sequence[Rule], nodes: Iterable[Node] | None = None) -> None:
        """Offer each node, from first to last unless `nodes` says otherwise, to the rules until one replaces it."""
        pending = list(self.graph.nodes if nodes is None else nodes)[::-1]
        budget = _REWRITES_PER_NODE * len(pending)
        while pending and budget:
            node = pending.pop()
            if node.op != "call_function" or not node.users:
                continue
            for candidate in rules:
                if (not candidate.targets or node.target in candidate.targets) and self._try(candidate, node):
                    pending.extend(reversed(self._emitted))
                    budget -= 1
                    break

    def emit(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Add a call before the node that the running rule looks at. It is taken back if the rule comes to nothing."""
        node = self._insert("call_function", target, args, kwargs)
        set_value(node, infer(node, self.fake_mode))
        return node

    def emit_attribute(self, name: str) -> Node:
        node = self._insert("get_attr", name, (), {})
        set_value(node, self.fake_mode.from_tensor(getattr(self.module, name), static_shapes=True))
        return node

    def emit_full(self, like: Node, number: Number) -> Node | None:
        value = value_of(like)
        sizes = self.size_arguments(value.shape)
        if sizes is None:
            return None
        return self.emit(aten.full.default, sizes, number, dtype=value.dtype, device=value.device)

    def broadcast(self, source: object, like: Node) -> Node | None:
        """`source` in the shape of `like`, if it is a tensor of the same dtype."""
        if not isinstance(source, Node) or not is_plain(source) or value_of(source).dtype != value_of(like).dtype:
            return None
        if all_equal(value_of(source).shape, value_of(like).shape):
            return source
        sizes = self.size_arguments(value_of(like).shape)
        return None if sizes is None else self.emit(aten.expand.default, source, sizes)

    def size_arguments(self, sizes: Sequence[Size]) -> list[int | Node] | None:
        """`sizes` as the argument of a call, if each is static or an input of the graph."""
        arguments: list[int | Node] = []
        for size in sizes:
            found = size if isinstance(size, int) else next((x for x, s in self._symbols if known_equal(s, size)), None)
            if found is None:
                return None
            arguments.append(found)
        return arguments

    def replace(self, old: Node, new: Node, name: str, emitted: Sequence[Node] = ()) -> bool:
        """Give the users of `old` the equal value `new`, unless anyone could tell. The rewrite counts for `name`."""
        if _crosses_checkpoint(old, new, emitted):
            return False
        changed: dict[Node, Any] | None = {}
        before = old.meta["val"]
        if isinstance(before, torch.Tensor | tuple | list) and not self.hazards.allow(old, new, emitted):
            return False
        if isinstance(before, torch.Tensor):
            if not same_type(before, value_of(new)):
                return False
            changed = restride(old, value_of(new), self.fake_mode, self.hazards)
        if changed is None:
            return False
        for node, value in changed.items():
            set_value(node, value)
        old.replace_all_uses_with(new)
        self.hazards.record(old, new, emitted)
        self.erase(old)
        self.rewrites[name] += 1
        return True

    def erase(self, node: Node) -> None:
        """Remove a node without users, and what only it needed, so that rules see true counts of users."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node not in self._erased:
                sources = node.all_input_nodes
                self.graph.erase_node(node)
                self._erased.add(node)
                pending.extend(source for source in sources if is_dead(source))

    @cached_property
    def _symbols(self) -> list[tuple[Node, torch.SymInt]]:
        inputs = [(node, node.meta.get("val")) for node in self.graph.find_nodes(op="placeholder")]
        return [(node, x) for node, x in inputs if isinstance(x, torch.SymInt) and not free_unbacked_symbols(x)]

    def _try(self, candidate: Rule, node: Node) -> bool:
        if not is_plain(node) or not (has_plain_operands(node) or _is_piece(node)):
            return False
        self._current, self._emitted = node, []
        new = candidate.function(self, node)
        replaced = new is not None and (
            self.replace(node, new, candidate.name, self._emitted) or self._replace_by_copy(node, new, candidate.name)
        )
        for unused in reversed(self._emitted):
            if not unused.users and unused not in self._erased:
                self.graph.erase_node(unused)
                self._erased.add(unused)
        return replaced

    def _replace_by_copy(self, old: Node, new: Node, name: str) -> bool:
        """Where a computed value must keep its own memory or strides, a copy still saves computing it."""
        is_own_memory = new in self._emitted and new.op == "call_function" and base_of(new) is new
        if is_own_memory or is_view(old) or old.target in _COPIES or not same_type(value_of(old), value_of(new)):
            return False
        layout = {"memory_format": torch.contiguous_format} if is_contiguous(value_of(old)) else {}
        return self.replace(old, self.emit(aten.clone.default, new, **layout), name, self._emitted)

    def _insert(self, op: str, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
        assert self._current is not None, "only a rule may emit"
        with self.graph.inserting_before(self._current):
            node = self.graph.create_node(op, target, args, kwargs)
        node.meta = {key: value for key, value in self._current.meta.items() if key not in _OWN_META}
        self._emitted.append(node)
        return node


def is_dead(node: Node) -> bool:
    return not node.users and (node.op == "get_attr" or is_pure(node))


def _is_piece(node: Node) -> bool:
    """Whether the node picks one result of a call on plain tensors."""
    source = node.args[0] if node.args else None
    return isinstance(source, Node) and isinstance(source.meta.get("val"), tuple | list) and has_plain_operands(source)


def _crosses_checkpoint(old: Node, new: Node, emitted: Sequence[Node]) -> bool:
    kept = {source for node in emitted for source in node.all_input_nodes}
    involved = [new, *(source for source in old.all_input_nodes if emitted and source not in kept)]
    return any(node.op == "call_function" and checkpoint_of(node) != checkpoint_of(old) for node in involved)
