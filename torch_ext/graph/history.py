"""Copies of a graph as the passes change it, for reports and checks."""

import copy
import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, GraphModule

from .pipeline import Pass, PassRecord, optimize


@dataclass(frozen=True)
class Version:
    after: str | None  # The pass that made it.
    graph: Graph
    constants: dict[str, Any]  # By node name.


@dataclass(frozen=True)
class History:
    passes: list[PassRecord]
    versions: list[Version]  # If kept: the graph as captured, then after each pass that changed it.

    def before(self, name: str) -> Version:
        """The graph that this pass was given."""
        earlier = itertools.takewhile(lambda record: record.name != name, self.passes)
        return self.versions[sum(bool(record.rewrites) for record in earlier)]


def version_of(module: GraphModule, after: str | None = None) -> Version:
    graph = copy.deepcopy(module.graph)
    attributes = graph.find_nodes(op="get_attr")
    return Version(after, graph, {node.name: operator.attrgetter(node.target)(module) for node in attributes})


def run_passes(
    module: GraphModule, disabled: Collection[str], keep_versions: bool, later: Sequence[Pass] = ()
) -> History:
    if not keep_versions:
        return History(optimize(module, disabled, later=later), [])
    versions = [version_of(module)]
    return History(optimize(module, disabled, lambda name: versions.append(version_of(module, name)), later), versions)
