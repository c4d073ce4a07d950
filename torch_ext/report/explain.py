"""`explain`: compiles and runs a model once, and reports on it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..backend import compile_module
from ..compiler import Compilation
from ..options import parse_options
from ..torch_compat import private_compilation
from .summary import Fallback, GraphSummary, KernelSummary, summarize
from .text import format_report


@dataclass(frozen=True, repr=False)
class Report:
    """One entry in `graphs` for each graph that Dynamo captured."""

    graphs: list[GraphSummary]

    @property
    def kernels(self) -> list[KernelSummary]:
        """In the order that they run. Repeated layers launch kernels of the same name."""
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    def __repr__(self) -> str:
        return format_report(self.graphs)


def explain(
    model: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Runs `model(*args, **kwargs)` through the compiler, under the caller's gradient mode."""
    checked = parse_options(options)
    compilations: list[Compilation] = []

    def observed(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return compile_module(module, inputs, checked, compilations.append)

    with private_compilation(model, observed) as compiled:
        compiled(*args, **(kwargs or {}))
    return Report(list(map(summarize, compilations)))
