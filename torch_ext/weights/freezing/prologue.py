"""Runs the part of a graph that depends on weights alone, once for each state of each set of weights."""

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...graph.values import value_of
from ...runtime.arena import lasting_tensors
from ...runtime.runner import Runner
from ...system import at_fork
from ...torch_compat import version_of
from .fingerprints import TIME_SHARE, Fingerprinter
from .snapshots import Snapshot, snapshot_of


class _Recipe:
    """How a value is made from which weights. Equal ones are one object, so comparing them walks nothing."""


_recipes: weakref.WeakValueDictionary[Hashable, _Recipe] = weakref.WeakValueDictionary()
# By how they were computed, so that the graphs of one model at several shapes share them.
_shared: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
_computing = threading.Lock()
at_fork(before=_computing.acquire, after_in_parent=_computing.release, after_in_child=_computing.release)
_address_of = Tensor.data_ptr


class _Entry:
    def __init__(self, weights: Sequence[Tensor], fingerprinter: Fingerprinter, expire: Callable[[], object]) -> None:
        self.snapshots = [snapshot_of(each, fingerprinter) for each in weights]
        self.stamp = (*map(id, weights), *map(version_of, weights))
        self.has_changed = fingerprinter.watch([each.fingerprint for each in self.snapshots])
        self.duration = 0  # Of the last call, in nanoseconds.
        self.results: list[Tensor] = []
        self.expire = expire
        for snapshot in self.snapshots:
            snapshot.dependants.add(self)


class Prologue:
    """`positions` say which of the whole graph's inputs are this one's."""

    def __init__(
        self, graph: Graph, positions: Sequence[int], constants: Mapping[Node, Tensor], results: Sequence[Node]
    ) -> None:
        self.graph, self.positions, self.constants, self.results = graph, positions, constants, results
        self._entries: dict[tuple[int, ...], _Entry] = {}  # Instances of one class share a graph.

    def before(self, run: Runner, fingerprinter: Fingerprinter) -> Runner:
        """`run` takes the results after the graph's own inputs."""
        entries, pick = self._entries, operator.itemgetter(*self.positions, self.positions[0])

        def run_frozen(inputs: list[Any]) -> list[Any]:
            weights = pick(inputs)[:-1]
            entry = entries.get(tuple(map(_address_of, weights)))
            if (
                entry is None
                or entry.stamp != (*map(id, weights), *map(version_of, weights))
                or entry.has_changed(weights, entry.duration // TIME_SHARE)
            ):
                entry = self._renew(weights, fingerprinter)
            inputs += entry.results
            start = perf_counter_ns()
            outputs = run(inputs)
            entry.duration = perf_counter_ns() - start
            return outputs

        return run_frozen

    def _renew(self, weights: Sequence[Tensor], fingerprinter: Fingerprinter) -> _Entry:
        key, entries = tuple(map(_address_of, weights)), self._entries
        with _computing:
            entry = _Entry(weights, fingerprinter, lambda: entries.pop(key, None))
            recipes = self._recipes(entry.snapshots)
            known = {node: found for node in self.results if (found := _shared.get(recipes[node])) is not None}
            known |= self.compute(weights, [node for node in self.results if node not in known])
            _shared.update({recipes[node]: result for node, result in known.items()})
            entry.results = [known[node] for node in self.results]
            entries[key] = entry
        return entry

    def _recipes(self, snapshots: Sequence[Snapshot]) -> dict[Node, Hashable]:
        recipes: dict[Node, Hashable] = dict(zip(self.graph.find_nodes(op="placeholder"), snapshots, strict=True))
        for node in self.graph.nodes:
            if node.op == "get_attr":
                recipes[node] = node  # A constant belongs to one graph.
            elif node not in recipes:
                sources: list[Node] = []
                blanked = repr(map_arg((node.args, node.kwargs), functools.partial(_noted, sources)))
                parts = node.target, blanked, *map(recipes.__getitem__, sources)
                recipes[node] = _recipes.setdefault(parts, _Recipe())
        return recipes

    @torch.no_grad()
    def compute(self, weights: Sequence[Tensor], wanted: Sequence[Node]) -> dict[Node, Tensor]:
        """In ATen, with each value freed after its last use."""
        results = dict(zip(wanted, lasting_tensors([value_of(node) for node in wanted])))
        last_users: dict[Node, Node | None] = dict.fromkeys(wanted)
        for node in reversed(self.graph.nodes):
            for source in node.all_input_nodes if node in last_users else ():
                last_users[source] = last_users.get(source) or node
        values: dict[Node, Any] = {**self.constants, **dict(zip(self.graph.find_nodes(op="placeholder"), weights))}
        for node in self.graph.nodes:
            if node in last_users and node not in values:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
                if node in results:
                    values[node] = results[node].copy_(values[node])
                for source in node.all_input_nodes:
                    if last_users[source] is node:
                        del values[source]
        return results


def _noted(sources: list[Node], node: Node) -> str:
    sources.append(node)
    return "a tensor"
