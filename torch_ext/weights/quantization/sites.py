"""The layers and tables of a graph that may be quantized, with names that hold across shapes and graph breaks."""

import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from ...graph.frozen import Frozen
from ...graph.layers import Layer, layer_of
from ...graph.nodes import first_input
from ...graph.ties import tied_layer
from ...graph.values import is_plain, value_of
from .profiles import AFTER, fingerprint

aten = torch.ops.aten

_MIN_ROWS, _NARROWEST_ROW = 4096, 16  # Of a table. Those of positions are smaller, and every token feels them.


@dataclass(frozen=True)
class Site:
    node: Node
    layer: Layer | None  # A lookup has none.
    sources: list[Node]  # The inputs that its weight is made from.

    @property
    def weight(self) -> Node:
        return self.layer.weight if self.layer else first_input(self.node)

    @property
    def is_short_table(self) -> bool:
        """It is quantized only with the layer that it is tied to, and so has no part in the other sites' names."""
        return self.layer is None and len(value_of(self.weight)) < _MIN_ROWS


def sites_of(graph: Graph) -> list[Site]:
    frozen, sites = Frozen(graph), []
    for node in graph.nodes:
        layer = layer_of(node, anywhere=True)
        if node not in frozen and (layer or _is_large_lookup(node)):
            weight = layer.weight if layer else first_input(node)
            if weight in frozen:
                sites.append(Site(node, layer, sources_of(weight)))
    return sites


def _is_large_lookup(node: Node) -> bool:
    if node.target is not aten.embedding.default or not all(map(is_plain, (node, *node.all_input_nodes))):
        return False
    table = value_of(first_input(node))
    is_long = table.shape[0] >= _MIN_ROWS or tied_layer(first_input(node)) is not None
    return table.is_floating_point() and is_long and table.shape[1] >= _NARROWEST_ROW


def sources_of(weight: Node) -> list[Node]:
    seen, pending = {weight: None}, [weight]
    while pending:
        fresh = [source for source in pending.pop().all_input_nodes if source not in seen]
        seen.update(dict.fromkeys(fresh))
        pending += fresh
    return [node for node in seen if node.op == "placeholder"]


def fingerprints_of(sites: list[Site], weights: Mapping[Node, torch.Tensor]) -> dict[Node, str]:
    return {source: fingerprint(weights[source]) for source in {each for site in sites for each in site.sources}}


def names_of(sites: list[Site], prints: Mapping[Node, str]) -> list[str]:
    """By each one's weights. One layer may have several uses, so also by the sites just before it, and by a count."""
    own = {
        x.node: " ".join(["layer" if x.layer else "table", *sorted(map(prints.__getitem__, x.sources))]) for x in sites
    }
    behind: dict[Node, frozenset[str]] = {}
    uses, names, short = Counter[str](), [], {x.node for x in sites if x.is_short_table}
    for node in sites[0].node.graph.nodes if sites else ():
        behind[node] = frozenset().union(*(behind[source] for source in node.all_input_nodes))
        if node in own:
            name = f"{own[node]}{AFTER}{zlib.crc32(str(sorted(behind[node])).encode()):08x}"
            names.append(f"{name} #{uses[name]}")
            uses[name] += 1
            behind[node] = behind[node] if node in short else frozenset([own[node]])
    return names
