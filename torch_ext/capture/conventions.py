"""Describes how a traced graph is called, for runtime/autograd.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..graph.nodes import leaves_in
from ..graph.values import memory_order, value_of
from ..runtime.autograd import Convention, Training
from ..torch_compat import TracedCall, hint_of, is_plain_tensor, tangents_of, traced_call


def convention_of(
    module: GraphModule, inputs: Sequence[Any], graph: GraphModule, backward: GraphModule | None, has_modes: bool
) -> Convention | None:
    """While `graph`, which was traced from Dynamo's `module`, is being compiled. None if it needs torch's wrappers."""
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    uses_streams = any(getattr(node.target, "namespace", "") == "streams" for node in graph.graph.nodes)
    if uses_streams or not all(map(_is_plain, (*inputs, *results))):
        return None
    if (call := traced_call(graph, backward, len(inputs))) is None:
        return None
    if has_modes and any(each.kind == "input" for each in call.results):  # Such a view must know that gradients are on.
        return None
    training = _training(call, inputs, graph, backward) if backward else None
    if backward and not training:
        return None
    dynamic_dims = [(position, each.dynamic_dims) for position, each in enumerate(call.results) if each.dynamic_dims]
    return Convention(call.written, dynamic_dims, has_modes, training)


def _is_plain(value: Any) -> bool:
    return is_plain_tensor(value) or isinstance(value, torch.SymInt | torch.SymFloat | int)


def _training(call: TracedCall, inputs: Sequence[Any], forward: GraphModule, backward: GraphModule) -> Training | None:
    outputs, gradients = (leaves_in(each.graph.output_node().args[0]) for each in (forward, backward))
    values = [each.meta.get("val") if isinstance(each, Node) else each for each in outputs]
    saved, tangents = values[len(call.results) :], list(tangents_of(backward.graph))
    tensors, arrivals = sum(map(torch.is_tensor, saved)), backward.graph.find_nodes(op="placeholder")
    layouts = [size for each in tangents for size in (*value_of(each).shape, *value_of(each).stride())]
    if (
        not all(map(_is_plain, saved))
        or arrivals[len(saved) :] != tangents
        or any(hint_of(size) is None for size in layouts)
    ):
        return None
    results = list(enumerate(call.results))
    return Training(
        results=len(results),
        tensors=tensors,
        tangents=[(position, memory_order(value_of(each))) for position, each in zip(call.tangents, tangents)],
        constant=[n for n, each in results if torch.is_tensor(values[n]) and not each.requires_grad],
        views=[n for n, each in results if each.kind == "view"],
        saved_views=[n for n, node in enumerate(outputs[len(results) :][:tensors]) if node.op != "placeholder"],
        detached=[n for n, each in enumerate(inputs) if gradients[n] is None and getattr(each, "grad_fn", None)],
    )
