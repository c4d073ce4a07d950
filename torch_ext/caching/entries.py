"""The bytes of the plan cache's entries. The key covers this code, so they need no version."""

import json
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..runtime.autograd import Unused
from ..runtime.serialization import Unstorable
from ..torch_compat import is_plain_tensor, outside_compilation
from ..weights import define_operators
from .encoding import decode, encode
from .graphs import GraphRecord, record_of, record_of_graph, restore
from .shapes import Shapes


def dumps(entry: Any) -> bytes:
    return zlib.compress(json.dumps(encode(entry, _encode_prologue)).encode(), 1)


def loads(content: bytes) -> Any:
    text = zlib.decompress(content)
    if b'"kiln.' in text:
        define_operators()
    return json.loads(text, object_hook=_decode)


def _encode_prologue(value: Any) -> Any:
    if type(value).__name__ != "Prologue":  # Its module is imported only under `freeze`.
        return None
    record = record_of_graph(value.graph, value.constants.__getitem__, set(value.results).__contains__)
    return {"@prologue": encode([record, list(value.positions), [each.name for each in value.results]])}


def _decode(fields: dict[str, Any]) -> Any:
    if "@prologue" not in fields:
        return decode(fields)
    from ..weights.freezing.prologue import Prologue

    record, positions, results = fields["@prologue"]
    with outside_compilation():
        graph, constants = restore(record, Shapes(()).fake_mode(), {})
    nodes = {node.name: node for node in graph.nodes}
    return Prologue(graph, positions, constants, [nodes[name] for name in results])


def storable_backward(whole: GraphModule) -> GraphRecord:
    """It is kept because its plan depends on which results the loss uses, and a later process may use others."""
    inputs = [node.meta.get("val") for node in whole.graph.find_nodes(op="placeholder")]
    if any(whole.children()) or not all(is_plain_tensor(each) or isinstance(each, torch.SymInt) for each in inputs):
        raise Unstorable("Its backward graph has control flow, or takes what is no plain tensor.")
    return record_of(whole, lambda node: node.op == "placeholder")


def restore_backward(content: bytes, shapes: Shapes, tangents: Sequence[int], unused: Unused) -> GraphModule:
    from ..capture.unused_outputs import without_unused
    from ..graph.values import infer, without_guards

    mode = shapes.fake_mode()
    with outside_compilation(), without_guards(mode):
        graph, constants = restore(loads(content), mode, shapes.symbols)
        for node in graph.nodes:
            if node.op == "get_attr":
                node.meta["val"] = mode.from_tensor(constants[node], static_shapes=True)
            elif node.op == "call_function":
                node.meta["val"] = infer(node, mode)
    return without_unused(GraphModule({node.name: each for node, each in constants.items()}, graph), tangents, unused)
