"""What quantizing costs each layer, on real inputs: its error against float, when it alone is quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from ..compiler import Compilation
from ..graph.layers import layer_of
from ..graph.nodes import base_of, module_path, source_line
from ..graph.values import value_of
from ..ir.dtypes import name_of
from ..weights.quantization.passes import Choice, computed
from ..weights.quantization.recipes import UNCHANGED, relative_error
from ..weights.quantization.sites import Site
from ..weights.summary import WeightSummary
from .reference import evaluate
from .rehearsal import can_rehearse, rehearsing


@dataclass(frozen=True)
class LayerSummary:
    operator: str
    weight: list[int]  # Its shape, as the model has it.
    kind: str  # A format's name, or "int8-rows".
    error: float | None
    reason: str  # Why it has more bits than were asked for.
    line: str | None
    module: str | None  # Its path in the model.


def summarize_weights(compilation: Compilation) -> list[WeightSummary]:
    return [each for record in compilation.history.passes for each in record.choices if isinstance(each, WeightSummary)]


def summarize_layers(compilation: Compilation, inputs: Sequence[Any] | None) -> list[LayerSummary]:
    choices = [each for record in compilation.history.passes for each in record.choices if isinstance(each, Choice)]
    if not choices or not compilation.history.versions:
        return []
    before = compilation.history.before("quantize")
    nodes, values = {node.name: node for node in before.graph.nodes}, dict[Any, Any]()
    summaries = []
    with rehearsing(inputs or ()):
        if inputs is not None and can_rehearse(before.graph):
            given = dict(zip(before.graph.find_nodes(op="placeholder"), inputs))
            given |= {node: before.constants[node.name] for node in before.graph.find_nodes(op="get_attr")}
            values = evaluate([node for node in before.graph.nodes if node.op == "call_function"], given)
        for choice in choices:
            node, recipe = nodes[choice.node], choice.recipe
            site, read, error = Site(node, layer_of(node, anywhere=True), []), values.__getitem__, None
            weight, is_unchanged = value_of(site.weight), recipe.kind == UNCHANGED
            if values:
                error = 0 if is_unchanged else relative_error(computed(site, choice, read), read(node))
            facts = str(node.target), _own_shape(site.weight), name_of(weight.dtype) if is_unchanged else recipe.kind
            summaries.append(LayerSummary(*facts, error, recipe.reason, source_line(node), module_path(node)))
    return summaries


def _own_shape(weight: Node) -> list[int]:
    """A linear layer multiplies by its weight transposed, and so by a view of what the user knows."""
    base = value_of(base_of(weight))
    return list((base if base.numel() == value_of(weight).numel() else value_of(weight)).shape)
