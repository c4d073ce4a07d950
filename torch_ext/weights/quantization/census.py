"""Which format each of a graph's weights ends in, so that none is left out in silence."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch.fx import Graph, GraphModule, Node

from ...graph.frozen import IMPORTED, IN_BODY, WEIGHT_NAME, Frozen
from ...graph.layers import layer_of
from ...graph.nodes import base_of, is_view, operator_name
from ...graph.values import is_plain, is_static, value_of
from ...torch_compat import origin_of_input
from ..summary import LARGE, WeightSummary, warning_about
from .recipes import UNCHANGED, Recipe


def name_inputs(graph: GraphModule, names: Sequence[str]) -> None:
    """`names` are those of the inputs that the graph was traced from."""
    for node in graph.graph.find_nodes(op="placeholder"):
        if (origin := origin_of_input(node)) is not None:
            node.meta[WEIGHT_NAME] = ".".join([names[origin[0]], *origin[1]])


class Census:
    def __init__(self, weights: dict[Node, WeightSummary]) -> None:
        self.weights = weights

    def note(self, sources: Iterable[Node], recipe: Recipe) -> None:
        for source in filter(self.weights.__contains__, sources):
            known = self.weights[source]
            if recipe.kind != UNCHANGED:
                self.weights[source] = replace(known, format=recipe.kind, reason=recipe.reason, is_quantized=True)
            elif not known.is_quantized:
                self.weights[source] = replace(known, reason=recipe.reason)

    def finish(self) -> list[WeightSummary]:
        if warning := warning_about(found := list(self.weights.values())):
            warnings.warn(warning, RuntimeWarning, 2)
        return found


def take_census(graph: Graph, is_quantizing: bool = True) -> Census:
    """Before the layers are rewritten. It counts frozen matrices, and large inputs that are used as weights."""
    reasons = {node: _why_no_site(node) for node in Frozen(graph).weights if node.users and IN_BODY not in node.meta}
    for layer in filter(None, (layer_of(node, anywhere=True) for node in graph.nodes)):
        source = base_of(layer.weight)
        if source.op == "placeholder" and source not in reasons and value_of(source).numel() >= LARGE:
            reasons[source] = "it is no parameter or buffer, or the model writes to it"
    matrices = (
        node for node in reasons if is_plain(node) and is_static(value_of(node).shape) and value_of(node).ndim > 1
    )
    weights = {node: _summary(node, reasons[node]) for node in matrices if value_of(node).is_floating_point()}
    if not is_quantizing:
        weights = {node: replace(each, reason="", should_be_quantized=False) for node, each in weights.items()}
    weights |= {node: node.meta[IMPORTED] for node in graph.find_nodes(op="placeholder") if IMPORTED in node.meta}
    return Census({node: each for node, each in weights.items() if each})


def note_import(sources: Sequence[Node], elements: int, format: str, reason: str = "") -> None:
    """Of a weight that is computed from these inputs, if the largest holds integers. With a reason, it is decoded."""
    levels = max(sources, key=lambda each: (value_of(each).numel(), value_of(each).is_floating_point()), default=None)
    if levels is None or value_of(levels).dtype not in (torch.int8, torch.uint8, torch.int32):
        return
    for source in sources:
        source.meta.setdefault(IMPORTED, None)
    levels.meta[IMPORTED] = replace(_summary(levels, reason), elements=elements, format=format, is_quantized=not reason)


def _summary(node: Node, reason: str) -> WeightSummary:
    return WeightSummary.of(node.meta.get(WEIGHT_NAME, node.name), value_of(node), reason)


def _why_no_site(weight: Node) -> str:
    reader = next(iter(weight.users))
    while is_view(reader) and reader.users:
        reader = next(iter(reader.users))
    if (name := operator_name(reader.target)).startswith("aten.embedding."):
        return "every token would feel the error of so small a table"
    return f"{name} reads it, which has no quantized form here"
