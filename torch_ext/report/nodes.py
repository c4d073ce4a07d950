"""A graph as plain data, for drawing."""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from ..compiler import Compilation
from ..graph.nodes import is_view, operator_name, source_line, written_by
from ..ir.dtypes import name_of


@dataclass(frozen=True)
class NodeSummary:
    name: str
    kind: str  # "input", "constant", "view", "part" (one result of several) or "operator".
    operator: str
    type: str
    operands: list[str]
    call: str
    line: str | None
    is_output: bool


def nodes_before(compilation: Compilation) -> list[NodeSummary]:
    """The graph as captured, if it was kept. Forward and backward were one graph then, and each gets its part."""
    history = compilation.joint or compilation.history
    if not history.versions:
        return []
    graph = history.versions[0].graph
    if not compilation.joint:
        return _summarize(graph, graph.nodes)
    needs_gradient: set[Node] = set()
    for node in graph.nodes:
        if node.name.startswith("tangents") or not needs_gradient.isdisjoint(node.all_input_nodes):
            needs_gradient.add(node)
    forward = {*_outputs(graph), *filter(written_by, graph.nodes)} - needs_gradient
    for node in reversed(graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    forward |= {node for node in graph.nodes if node.target is operator.getitem and node.args[0] in forward}
    if compilation.role == "forward":
        return _summarize(graph, forward)
    backward = {node for node in graph.nodes if node not in forward and node.op != "output"}
    saved = {source for node in backward for source in node.all_input_nodes} - backward
    return _summarize(graph, backward | saved, saved)


def nodes_after(compilation: Compilation) -> list[NodeSummary]:
    return _summarize(compilation.module.graph, compilation.module.graph.nodes)


def _outputs(graph: Graph) -> list[Node]:
    return graph.output_node().all_input_nodes


def _summarize(graph: Graph, shown: Iterable[Node], as_inputs: Collection[Node] = ()) -> list[NodeSummary]:
    wanted, outputs = set(shown), set(_outputs(graph))
    summaries = []
    for node in graph.nodes:
        is_input = node.op == "placeholder" or node in as_inputs
        if node in wanted and node.op != "output" and (node.users or not is_input):
            is_call = node.op == "call_function" and not is_input
            target = operator_name(node.target) if is_call else node.name
            arguments = [*map(str, node.args), *(f"{key}={value}" for key, value in node.kwargs.items())]
            summary = NodeSummary(
                name=node.name,
                kind="input" if is_input else _kind(node),
                operator=target,
                type=_type(node.meta.get("val")),
                operands=[source.name for source in node.all_input_nodes] if is_call else [],
                call=f"{node.name} = {target}({', '.join(arguments)})" if is_call else node.name,
                line=source_line(node),
                is_output=node in outputs,
            )
            summaries.append(summary)
    return summaries


def _kind(node: Node) -> str:
    if node.op == "get_attr":
        return "constant"
    return "view" if is_view(node) else "part" if node.target is operator.getitem else "operator"


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{name_of(value.dtype)}[{'nested' if value.is_nested else ', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"{len(value)} results"
    return str(value) if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool) else ""
