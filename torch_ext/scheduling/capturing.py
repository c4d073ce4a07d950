"""Whether a CUDA graph can hold a plan: all of it must be queued on one device, with nothing waited for."""

import operator
from collections.abc import Container

import torch
from torch.fx import Graph, Node

from ..graph.nodes import argument, is_elementwise, is_view, written_nodes
from ..graph.primitives import kiln
from ..graph.values import devices_of, is_plain, value_of
from ..ir.program import Call, Program
from ..lowering.attention import GPU_ATTENTION
from ..runtime.plan import Capturing

aten = torch.ops.aten
RESULTS = "kiln_results"  # In a forward module's meta: how many of its outputs the caller sees.

# Any other may wait for the device, which a capture does not survive.
_QUEUED = frozenset(
    {
        *(aten.convolution, aten.convolution_backward, kiln.upload),
        *(each.overloadpacket for each in GPU_ATTENTION),
        *(aten.randint, aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.native_dropout),
        *(aten.topk, aten.sort, aten.cumsum, aten.empty_strided, aten._int_mm, aten._scaled_mm),
    }
)
_ADDRESSES_MEMORY = (aten.as_strided.default, aten.view.dtype)  # They would not see a copy as they see the original.


def inspect_for_capture(graph: Graph, program: Program, is_backward: bool, results: int | None) -> Capturing:
    inputs = graph.find_nodes(op="placeholder")
    written = written_nodes(graph.nodes)
    seeds = {
        argument(node, name)
        for node in graph.find_nodes(
            op="call_function", target=aten._scaled_dot_product_efficient_attention_backward.default
        )
        for name in ("philox_seed", "philox_offset")
    }
    numbers = {node for node in inputs if not devices_of(node)}
    # Nothing guards the strides of the gradients that a backward graph gets.
    variable = {node for node in inputs if is_plain(node) and (_is_symbolic(node) or is_backward)}

    def positions(kind: Container[object]) -> list[int]:
        return [number for number, node in enumerate(inputs) if node in kind]

    obstacle = _obstacle(graph, program, written, seeds)
    return Capturing(obstacle, positions(written), positions(numbers), positions(variable), positions(seeds), results)


def _is_symbolic(node: Node) -> bool:
    return not all(isinstance(size, int) for size in (*value_of(node).shape, *value_of(node).stride()))


def _obstacle(graph: Graph, program: Program, written: set[Node], seeds: set[Node]) -> str | None:
    if len(program.targets) != 1:
        return "it has generated code for no device, or for several"
    [device] = program.targets
    for node in graph.nodes:
        if node.op == "placeholder" and isinstance(node.meta.get("val"), torch.Tensor) and not is_plain(node):
            return f"its input {node.name} is not a plain tensor"
        if node.op != "output" and any(each != device for each in devices_of(node)):
            is_uploaded = all(user.target is kiln.upload.default for user in node.users) and node not in written
            if not (node.op == "placeholder" and value_of(node).ndim == 0 and (is_uploaded or node in seeds)):
                return f"{node.name} is not on {device}"
    nodes = {node.name: node for node in graph.nodes}
    for call in (step for step in program.steps if isinstance(step, Call)):
        if not _is_queued(call, nodes.get(call.name)):
            return f"{call.origin.operator} may wait for the device"
    return None


def _is_queued(call: Call, node: Node | None) -> bool:
    if call.target in _ADDRESSES_MEMORY:
        return False
    if call.target is operator.getitem or getattr(call.target, "overloadpacket", None) in _QUEUED:
        return True
    if node is None:
        return False
    # Arithmetic on sizes is the same in every replay, since each set of sizes has a graph of its own.
    is_on_sizes = not any(map(devices_of, (node, *node.all_input_nodes))) and not hasattr(call.target, "tags")
    return is_view(node) or is_on_sizes or is_elementwise(node)
