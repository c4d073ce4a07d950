"""Where inputs lie in memory. Tracing builds that into the graph, and Dynamo has no guard on it.

So inputs are traced as if each had a storage to itself and began at its start. A call for which the difference matters
runs in eager.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..graph.hazards import KEEPS_STORAGE
from ..graph.nodes import addresses_storage, argument, family_of, first_input, is_view, source_line
from ..graph.values import is_static, value_of
from ..runtime.arena import span_of
from ..torch_compat import hint_of, is_plain_tensor, stand_in_for, written_positions
from .eager import InputCheck, NeedsEager

aten = torch.ops.aten
_TAKES_OFFSET = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


def separated(module: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The inputs to trace with. A program that addresses storage itself needs the real offsets."""
    tensors = [each for each in inputs if is_plain_tensor(each)]
    sharers = Counter(each.untyped_storage() for each in tensors)
    keeps_offsets = addresses_storage(module)

    def stand_in(tensor: Tensor) -> Tensor:
        is_apart = sharers[tensor.untyped_storage()] == 1 and (keeps_offsets or tensor.storage_offset() == 0)
        return tensor if is_apart else stand_in_for(tensor, keeps_offsets)

    return [stand_in(each) if is_plain_tensor(each) else each for each in inputs]


def input_check(graph: Graph, module: GraphModule) -> InputCheck:
    """For a forward or inference graph that is being compiled. `module` is Dynamo's graph."""
    inputs, written = graph.find_nodes(op="placeholder"), written_positions()
    offsets: dict[int, int] = {}
    for node in graph.nodes:
        if family_of(node) in _TAKES_OFFSET and (source := _storage_of(node)).op == "placeholder":
            position = inputs.index(source)
            if position in written and addresses_storage(module):  # It may write outside the input's elements.
                raise NeedsEager("It writes to an input whose storage it addresses.", source_line(node))
            if argument(node, "storage_offset") is not None:
                offsets[position] = hint_of(value_of(source).storage_offset())
    values = {n: node.meta.get("val") for n, node in enumerate(inputs)}
    tensors = {n: each for n, each in values.items() if is_plain_tensor(each) and _has_memory(each)}
    places = frozenset(place for place, position in enumerate(tensors) if position in written)
    return InputCheck(offsets, list(tensors), places, list(map(_static_span, tensors.values())))


def _has_memory(fake: Tensor) -> bool:
    """The tokens that order effects are traced as empty tensors, and arrive as None."""
    return not fake.is_meta and not (is_static(fake.shape) and fake.numel() == 0)


def _static_span(fake: Tensor) -> int | None:
    """In bytes. A size that tracing has pinned to one value may still be a symbol, for which `nbytes` raises."""
    return hint_of(span_of(fake)) * fake.itemsize if is_static((*fake.shape, *fake.stride())) else None


def _storage_of(node: Node) -> Node:
    """The node whose storage, or a copy of it with the same offsets, this one's first operand lies in."""
    node = first_input(node)
    while is_view(node) or node.target in KEEPS_STORAGE or family_of(node) is aten.as_strided_scatter:
        node = first_input(node)
    return node
