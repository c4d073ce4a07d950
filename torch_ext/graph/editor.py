"""Applying rewrites. A rule says which values are equal; the editor decides whether the swap could be noticed."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import Target

from ..torch_compat import FakeTensorMode
from .hazards import Hazards
from .literals import Number
from .nodes import base_of, first_input, is_pure, is_view
from .restride import restride
from .values import (
    Size,
    all_equal,
    fake_mode_of,
    has_plain_operands,
    identical_layout,
    infer,
    infer_static_view,
    is_contiguous,
    is_plain,
    known_equal,
    same_type,
    set_value,
    value_of,
)
from .views import SIMPLE_VIEWS

aten = torch.ops.aten

# What a node's meta says about its own result, which a new node must not inherit.
_OWN_META = frozenset({"val", "example_value", "eager_input_vals", "unbacked_bindings"})
_COPIES = frozenset({aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default})
# Rules also run on what rules emit; this bounds the rewrites of one sweep, for each node of the graph.
_REWRITES_PER_NODE = 8

RuleFunction = Callable[["Editor", Node], Node | None]


@dataclass(frozen=True)
class Rule:
    """A function that gives a node of equal value for a call, or None to decline."""

    name: str
    function: RuleFunction
    targets: frozenset[object] = frozenset()
    when: Callable[[Node], bool] | None = None

    def covers(self, target: object) -> bool:
        return not self.targets or target in self.targets


@dataclass(frozen=True)
class Formula:
    """A rewrite that changed the amount of work. Each pair is before and after, at the traced sizes."""

    texts: list[tuple[str, str]]  # For each result.
    flops: tuple[int, int]
    bytes: tuple[int, int]
    line: str | None


def rule(*targets: object, when: Callable[[Node], bool] | None = None) -> Callable[[RuleFunction], Rule]:
    """Make a rule for the calls of `targets`, or of any operator, for which `when` holds."""
    return lambda function: Rule(function.__name__, function, frozenset(targets), when)


def checkpoint_of(node: Node) -> tuple[object, ...]:
    """What the partitioner has been told to do with the node. Work never moves between nodes that differ in it."""
    tag = node.meta.get("partitioner_tag") or ""
    return node.meta.get("recompute"), node.meta.get("ac_graph_id"), tag if tag.startswith("must_be") else None


class Editor:
    """One pass's access to a graph. It counts the rewrites by rule."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self.graph = module.graph
        self.rewrites: Counter[str] = Counter()
        self.formulas: list[Formula] = []
        self.choices: list[Any] = []  # What a pass decided for each of its layers, for reports.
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
        by_target: dict[object, list[Rule]] = {}
        while pending and budget:
            node = pending.pop()
            if node.op != "call_function" or not node.users:
                continue
            if (covering := by_target.get(node.target)) is None:
                covering = by_target[node.target] = [each for each in rules if each.covers(node.target)]
            matching = [each for each in covering if each.when is None or each.when(node)]
            if matching and _is_ordinary(node) and any(self._try(each, node) for each in matching):
                pending.extend(reversed(self._emitted))
                budget -= 1

    def attempt(self, name: str, node: Node, function: RuleFunction) -> bool:
        """Offer one node to one function, for a pass that chooses its own order."""
        return _is_ordinary(node) and self._try(Rule(name, function), node)

    def emit(self, target: Target, *args: Any, **kwargs: Any) -> Node:
        """Add a call before the node that the running rule looks at. It is taken back if the rule comes to nothing."""
        node = self._insert("call_function", target, args, kwargs)
        assert self._current is not None
        is_same = _is_same_view(node, self._current)
        set_value(node, value_of(self._current) if is_same else infer(node, self.fake_mode))
        return node

    def emit_again(self, node: Node, replacements: Mapping[Node, Node]) -> Node:
        """The call of `node`, with some of its operands replaced."""
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: replacements.get(source, source))
        return self.emit(node.target, *args, **kwargs)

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
        self._current, self._emitted, formulas = node, [], len(self.formulas)
        new = candidate.function(self, node)
        replaced = new is not None and (
            self.replace(node, new, candidate.name, self._emitted) or self._replace_by_copy(node, new, candidate.name)
        )
        for unused in reversed(self._emitted):
            if not unused.users and unused not in self._erased:
                self.graph.erase_node(unused)
                self._erased.add(unused)
        if not replaced:
            del self.formulas[formulas:]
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


def _is_ordinary(node: Node) -> bool:
    """Whether rules may look at the node: it is a plain tensor, computed from plain tensors."""
    is_piece = node.target is operator.getitem and first_input(node).op == "call_function"
    return is_plain(node) and has_plain_operands(first_input(node) if is_piece else node)


def _is_same_view(new: Node, old: Node) -> bool:
    """Whether `old`'s fake value describes `new` as well, which saves a fake call."""
    if new.target not in SIMPLE_VIEWS or base_of(new) is not base_of(old):
        return False
    layout, value = infer_static_view(new), value_of(old)
    return layout is not None and all_equal(layout.shape, value.shape) and identical_layout(layout, value)


def _crosses_checkpoint(old: Node, new: Node, emitted: Sequence[Node]) -> bool:
    kept = {source for node in emitted for source in node.all_input_nodes}
    involved = [new, *(source for source in old.all_input_nodes if emitted and source not in kept)]
    return any(node.op == "call_function" and checkpoint_of(node) != checkpoint_of(old) for node in involved)
