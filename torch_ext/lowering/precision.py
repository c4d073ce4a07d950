"""Which half-precision values may stay in float32 between kernels.

A CPU computes in float32 anyway. Rounding each result costs more than the bytes that it saves, and loses accuracy.
"""

import torch
from torch.fx import Graph, Node

from ..graph.hazards import Hazards
from ..graph.layers import LAYERS
from ..graph.nodes import base_of, calls_any, written_by
from ..graph.primitives import kiln

aten = torch.ops.aten
_OWN_PRODUCTS = kiln.packed_gemm.default, kiln.dot_rows.default
_CONTRACTIONS = (*LAYERS, aten.bmm.default, aten.convolution_backward.default, *_OWN_PRODUCTS)


def unrounded_nodes(graph: Graph, hazards: Hazards) -> set[Node]:
    """Only in a graph with layers. Any other is bound by memory, and may lean on rounding, as compensated sums do."""
    if not calls_any(graph, *_CONTRACTIONS):
        return set()
    stored = {base_of(source) for node in graph.nodes if written_by(node) for source in node.all_input_nodes}
    casts = set(graph.find_nodes(op="call_function", target=aten._to_copy.default))
    return {node for node in graph.nodes if not hazards.escapes(node)} - stored - casts
