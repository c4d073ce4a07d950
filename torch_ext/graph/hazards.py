"""Who can tell which memory a value lives in, and so which replacements of equal values are safe."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch.fx import Graph, Node

from ..torch_compat import OpOverload
from .nodes import base_of, first_input, is_pure, is_view, written_by

aten = torch.ops.aten

# What happens to a value's memory, directly or through its views.
ESCAPES = 1  # It is returned, written to, or handed to something that may return it.
READ_LATE = 2  # It is read at or after the graph's first write.
PINNED = 4  # An operator addresses it by its own strides, or asks for them.

_READS_LAYOUT = frozenset(
    {
        aten.as_strided.default,
        aten.as_strided_copy.default,
        aten.as_strided_scatter.default,
        aten.as_strided_.default,
        aten._reshape_alias.default,
        aten.resize.default,
        aten.set.source_Tensor,
        aten.set_.source_Tensor,
        aten.sym_stride.int,
        aten.sym_storage_offset.default,
        aten.view.dtype,
        aten.view_as_complex.default,
    }
)
# These copy the whole storage of their first argument, and keep its strides and offset.
KEEPS_STORAGE = frozenset(
    {aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default}
)
# Autograd does not take the results of these for views.
_UNTRACKED_VIEWS = frozenset({aten._unsafe_view.default, aten.detach.default})


class Hazards:
    """The uses of each value's memory. Uses are only ever added, so the answers err towards refusing."""

    def __init__(self, graph: Graph) -> None:
        self._output = graph.output_node()
        # The backward part of a joint graph runs after every write, and after the caller has had the outputs.
        self.is_joint = any(map(_is_tangent, graph.find_nodes(op="placeholder")))
        self._written: set[Node] = set()
        self._late: set[Node] = set()
        self._uses: defaultdict[Node, int] = defaultdict(int)
        for node in graph.nodes:
            if targets := written_by(node):
                self._written.update([node], map(base_of, targets))
            if self._written:
                self._late.add(node)
        for node in reversed(graph.nodes):
            self._mark_inputs(node)

    def is_pinned(self, node: Node) -> bool:
        return bool(self._uses[node] & PINNED)

    def escapes(self, node: Node) -> bool:
        return bool(self._uses[node] & ESCAPES)

    def is_written(self, node: Node) -> bool:
        """Whether the graph writes to the memory of `node` at any point."""
        return bool(self._written) and base_of(node) in self._written

    def allow(self, old: Node, new: Node, emitted: Sequence[Node]) -> bool:
        """Whether `new`, made from the nodes `emitted` just before `old`, may stand in for `old`."""
        if self.is_pinned(old) or self._reads_too_late(old, emitted):
            return False
        if isinstance(old.meta["val"], tuple | list):
            escaping = self.escapes(old) + self.escapes(new)
            return escaping == 0 or (escaping == 1 and not self.is_joint)
        if self._output in old.users and not self._may_return(old, new):
            return False
        old_base, new_base = base_of(old), base_of(new)
        if old_base is new_base:
            return True
        if old_base in self._written or (new_base in self._written and self._uses[old] & READ_LATE):
            return False
        if self.is_joint and (self.escapes(new_base) or (new_base.op == "placeholder" and not _is_tangent(new_base))):
            return False  # The partitioner might save it, and the caller may overwrite it before the backward pass.
        return not self.escapes(old) or self._may_change_base(old, new)

    def record(self, old: Node, new: Node, emitted: Sequence[Node]) -> None:
        """Take note that `new` now has the users of `old`."""
        if old in self._late:
            self._late.update(emitted)
        self._uses[new] |= self._uses[old]
        pending = [*emitted, new]
        while pending:
            pending.extend(self._mark_inputs(pending.pop()))

    def _reads_too_late(self, old: Node, emitted: Iterable[Node]) -> bool:
        if not self._written or not (self.is_joint or old in self._late):
            return False
        reads = {x for node in emitted if not is_view(node) for x in node.all_input_nodes}
        return any(map(self.is_written, reads.difference(old.all_input_nodes)))

    def _may_return(self, old: Node, new: Node) -> bool:
        # Autograd forbids writing to an output that it takes for a view, so none may become one.
        becomes_view = _is_tracked_view(new) and not _is_tracked_view(old)
        loses_detach = old.target is aten.detach.default and new.target is not old.target
        return new.op == "call_function" and self._output not in new.users and not becomes_view and not loses_detach

    def _may_change_base(self, old: Node, new: Node) -> bool:
        """Whether an escaping value may move: nothing else may escape in the memory that it leaves or enters."""
        old_base, new_base = base_of(old), base_of(new)
        if not _is_fresh(old_base) or not _is_fresh(new_base) or self.escapes(new_base):
            return False
        return _is_only_view(old) and (not self.is_joint or _is_only_read_by(new, old))

    def _mark_inputs(self, node: Node) -> list[Node]:
        """Add what `node` does to the uses of its inputs, and return those that gained any."""
        direct = READ_LATE if node in self._late or node.op == "output" else 0
        if node.target in _READS_LAYOUT:
            direct |= PINNED
        if not isinstance(node.target, OpOverload) and not is_pure(node):
            direct |= ESCAPES
        inherited = self._uses[node]
        if node.target in KEEPS_STORAGE:
            inherited &= PINNED
        elif node in self._written and (targets := written_by(node)):
            for target in targets:
                self._uses[target] |= ESCAPES
        elif node.target is not operator.getitem and not is_view(node):
            inherited = 0
        changed = []
        for source in node.all_input_nodes if direct or inherited else ():
            uses = direct | (inherited if node.args and source is node.args[0] else 0)
            if uses & ~self._uses[source]:
                self._uses[source] |= uses
                changed.append(source)
        return changed


def _is_tangent(placeholder: Node) -> bool:
    return str(placeholder.target).startswith("tangents")


def _is_tracked_view(node: Node) -> bool:
    return is_view(node) and node.target not in _UNTRACKED_VIEWS


def _is_fresh(base: Node) -> bool:
    """Whether each call of the graph allocates this memory anew."""
    producer = first_input(base) if base.target is operator.getitem else base
    return isinstance(producer.target, OpOverload) and not written_by(producer)


def _is_only_view(node: Node) -> bool:
    """Whether the memory of `node` can be reached through `node` alone."""
    while is_view(node):
        node = first_input(node)
        if len(node.users) > 1:
            return False
    return True


def _is_only_read_by(node: Node, reader: Node) -> bool:
    return _is_only_view(node) and all(user is reader for user in node.users)
