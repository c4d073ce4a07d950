"""FX graphs as records, for keys and for storing."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from ..runtime.serialization import Unstorable
from ..runtime.sizes import evaluate_size
from ..torch_compat import FakeTensorMode, is_plain_tensor, python_text

Size = int | str


@dataclass(frozen=True)
class Reference:
    node: int


@dataclass(frozen=True)
class TensorType:
    dtype: torch.dtype
    device: torch.device
    shape: list[Size]
    strides: list[Size]
    offset: Size


class NodeRecord(NamedTuple):
    op: str
    name: str
    target: Any  # For `get_attr`, the attribute itself.
    args: Any
    kwargs: Any
    value: Any
    trace: int


class GraphRecord(NamedTuple):
    nodes: list[NodeRecord]
    traces: list[str | None]  # Equal layers share theirs.


def type_of(value: Any) -> Any:
    """Of a fake value. Only the types of plain tensors and sizes can be restored."""
    if isinstance(value, list | tuple):
        return list(map(type_of, value))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return python_text(value)  # type: ignore[arg-type]
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise Unstorable("It involves a sparse, nested or quantized tensor.")
    shape, strides = ([*map(python_text, sizes)] for sizes in (value.shape, value.stride()))
    layout = TensorType(value.dtype, value.device, shape, strides, python_text(value.storage_offset()))
    return layout if is_plain_tensor(value) else [type(value).__name__, value.is_conj(), value.is_neg(), layout]


def record_of(module: GraphModule, is_typed: Callable[[Node], bool]) -> GraphRecord:
    def attribute(node: Node) -> Any:
        found = operator.attrgetter(str(node.target))(module)
        return record_of(found, is_typed) if isinstance(found, GraphModule) else found

    return record_of_graph(module.graph, attribute, is_typed)


def record_of_graph(graph: Graph, attribute: Callable[[Node], Any], is_typed: Callable[[Node], bool]) -> GraphRecord:
    references, traces, nodes = dict[Node, Any](), dict[str | None, int](), []
    for number, node in enumerate(graph.nodes):
        references[node] = Reference(number)
        args, kwargs = map_arg((node.args, node.kwargs), references.__getitem__)
        target = attribute(node) if node.op == "get_attr" else node.target
        value = type_of(node.meta.get("val")) if is_typed(node) else None
        trace = traces.setdefault(node.meta.get("stack_trace"), len(traces))
        nodes.append(NodeRecord(node.op, node.name, target, args, kwargs, value, trace))
    return GraphRecord(nodes, list(traces))


def restore(record: GraphRecord, mode: FakeTensorMode, symbols: Mapping[str, Any]) -> tuple[Graph, dict[Node, Any]]:
    """The graph, in which the nodes that had their types recorded have fake values, and its constants."""
    graph, nodes, constants = Graph(), list[Node](), {}
    for each in record.nodes:
        args, kwargs = map_aggregate((each.args, each.kwargs), lambda x: nodes[x.node] if type(x) is Reference else x)
        node = graph.create_node(each.op, each.name if each.op == "get_attr" else each.target, args, kwargs, each.name)
        node.meta["stack_trace"] = record.traces[each.trace]
        if each.op == "get_attr":
            constants[node] = each.target
        if each.value is not None:
            node.meta["val"] = _fake(each.value, mode, symbols)
        nodes.append(node)
    return graph, constants


def _fake(kind: TensorType | Size, mode: FakeTensorMode, symbols: Mapping[str, Any]) -> Any:
    if not isinstance(kind, TensorType):
        return evaluate_size(kind, symbols)
    shape, strides, [offset] = (
        [evaluate_size(x, symbols) for x in sizes] for sizes in (kind.shape, kind.strides, [kind.offset])
    )
    with mode:
        if kind.offset == 0:
            return torch.empty_strided(shape, strides, dtype=kind.dtype, device=kind.device)
        length = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
        return torch.empty(length, dtype=kind.dtype, device=kind.device).as_strided(shape, strides, offset)
