"""What quantizing costs each layer, on real inputs: its error against float, when it alone is quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..compiler import Compilation
from ..graph.layers import layer_of
from ..graph.nodes import source_line
from ..graph.values import value_of
from ..quantization.passes import computed
from ..quantization.recipes import relative_error
from ..quantization.sites import Site
from .reference import evaluate
from .rehearsal import can_rehearse, rehearsing


@dataclass(frozen=True)
class LayerSummary:
    operator: str
    weight: list[int]  # Its shape.
    kind: str  # "int8", "int8-rows", "int8-weights", "bfloat16" or "float32".
    error: float | None
    reason: str  # Why it is not of the narrowest kind.
    line: str | None


def summarize_layers(compilation: Compilation, inputs: Sequence[Any] | None) -> list[LayerSummary]:
    choices = [choice for record in compilation.history.passes for choice in record.choices]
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
            site = Site(node, layer_of(node, choice.on_gpu), [])
            read = values.__getitem__
            error = relative_error(computed(site, recipe, choice.on_gpu, read), read(node)) if values else None
            facts = str(node.target), list(value_of(site.weight).shape), recipe.kind
            summaries.append(LayerSummary(*facts, error, recipe.reason, source_line(node)))
    return summaries
