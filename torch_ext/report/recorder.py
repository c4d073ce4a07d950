"""A backend that compiles as kiln does, and sums up each graph on its first call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from ..capture.breaks import Breaks
from ..capture.eager import NoteBreak
from ..compiler import Compilation
from ..driver import compile_dynamo_graph
from ..options import parse_options
from ..probes.timing import measure
from ..runtime.runner import Runner
from ..uncaptured import noting_weights
from .summary import GraphSummary, summarize


class Recorder:
    """`overrides` win over the options that `torch.compile` passes."""

    def __init__(self, overrides: Mapping[str, Any] | None = None) -> None:
        self.overrides = dict(overrides or {})
        parse_options(self.overrides)  # Dynamo would bury the error in one of its own.
        self.graphs: list[GraphSummary] = []
        self.breaks = Breaks()

    def backend(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        checked = replace(parse_options({**(options or {}), **self.overrides}, mode), keep_graphs=True)

        def compile_graph(note_break: NoteBreak) -> Callable[..., Any]:
            def note(reason: str, line: str | None) -> None:
                self.breaks.note(reason, line)
                note_break(reason, line)

            return compile_dynamo_graph(module, inputs, checked, self._observe, note)

        return noting_weights(module, inputs, compile_graph)

    def _observe(self, compilation: Compilation) -> Runner:
        is_first = True

        def run(inputs: list[Any]) -> list[Any]:
            nonlocal is_first
            if is_first:
                is_first = False
                self.graphs.append(summarize(compilation, measure(compilation, inputs), inputs))
            return compilation.run(inputs)

        return run
