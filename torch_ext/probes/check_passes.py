"""Compares a graph after the passes with the graph before them, both run in ATen."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ..graph.history import History, Version
from ..graph.nodes import source_line
from ..torch_compat import is_plain_tensor, sizes_given
from .comparison import CheckError, difference
from .reference import evaluate
from .rehearsal import can_rehearse, map_memory, rehearsing, written_inputs
from .wording import short_line


def check_passes(history: History, inputs: Sequence[Any], role: str) -> None:
    """A joint graph takes more inputs than its forward part has: the outputs' gradients. Those are drawn at random."""
    last = history.versions.index(history.before("quantize"))  # It is meant to change the results.
    captured, *rewritten = history.versions[: last + 1]
    if not rewritten or not can_rehearse(captured.graph):
        return
    with rehearsing(inputs):
        gradients = _draw_gradients(captured, inputs)
        if gradients is None:
            return
        inputs = [*inputs, *gradients]
        written = written_inputs(captured.graph)
        expected = functools.cache(lambda trial: _results(captured, inputs, written, trial))

        def retry(name: str, trial: int) -> Any:
            return expected(trial)[name][1]

        def problem_with(version: Version) -> str | None:
            actual = _results(version, inputs, written, None)
            for name, (node, value) in expected(None).items():
                if problem := difference(actual[name][1], value, functools.partial(retry, name)):
                    source = f"\n  source     {short_line(line)}" if (line := source_line(node)) else ""
                    return f"\n  result     {name} ({node.name})\n  error      {problem}{source}"
            return None

        if problem_with(rewritten[-1]):
            name, problem = next((each.after, found) for each in rewritten if (found := problem_with(each)))
            raise CheckError(
                f"The pass {name} changes what the {role} graph computes. "
                f'options={{"disable": ["{name}"]}} leaves it out.{problem}'
            )


def _results(
    version: Version, inputs: Sequence[Any], written: Sequence[int], trial: int | None
) -> dict[str, tuple[Node, Any]]:
    graph = version.graph
    placeholders = graph.find_nodes(op="placeholder")
    given = dict(zip(placeholders, inputs, strict=True))
    given |= {node: version.constants[node.name] for node in graph.find_nodes(op="get_attr")}
    values = evaluate([node for node in graph.nodes if node.op == "call_function"], given, trial)
    [outputs] = graph.find_nodes(op="output")[0].args
    nodes = {f"output {position}": node for position, node in enumerate(outputs) if isinstance(node, Node)}
    nodes |= {f"input {position}, written in place": placeholders[position] for position in written}
    return {name: (node, values[node]) for name, node in nodes.items()}


def _draw_gradients(version: Version, inputs: Sequence[Any]) -> list[torch.Tensor] | None:
    """None if the inputs do not say what their sizes are."""
    declared = [node.meta.get("val") for node in version.graph.find_nodes(op="placeholder")]
    symbols = [(symbol, value) for symbol, value in zip(declared, inputs) if isinstance(symbol, torch.SymInt)]
    gradients = []
    torch.default_generator.manual_seed(0)
    for fake in declared[len(inputs) :]:
        sizes = sizes_given([*fake.shape, *fake.stride()], symbols) if is_plain_tensor(fake) else None
        if sizes is None:
            return None
        empty = torch.empty_strided(sizes[: fake.dim()], sizes[fake.dim() :], dtype=fake.dtype, device=fake.device)
        gradients.append(map_memory(empty, torch.randn_like))
    return gradients
