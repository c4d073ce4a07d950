"""`explain`: compiles and runs a model once, and reports on it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..graph.editor import Formula
from ..probes.precision import LayerSummary
from ..torch_compat import private_compilation, replacing_backend
from ..uncaptured import listing_uncaptured
from ..weights.summary import WeightSummary
from .gradients import run_backward
from .page import render_page
from .recorder import Recorder
from .summary import Fallback, GraphSummary, KernelSummary
from .text import format_report


@dataclass(frozen=True, repr=False)
class Report:
    """One entry in `graphs` for each graph that was compiled, in the order of their first calls."""

    graphs: list[GraphSummary]
    breaks: list[str] = field(default_factory=list)  # Where code runs in eager: the user's line, and under it why.
    uncaptured: list[WeightSummary] = field(default_factory=list)  # Under `quantize`: the weights that no graph reads.

    @property
    def kernels(self) -> list[KernelSummary]:
        """In the order that they run. Repeated layers launch kernels of the same name."""
        return [kernel for graph in self.graphs for kernel in graph.kernels]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs for fallback in graph.fallbacks]

    @property
    def layers(self) -> list[LayerSummary]:
        """Under `quantize`: each layer's type, and its relative error on these inputs."""
        return [layer for graph in self.graphs for layer in graph.layers]

    @property
    def weights(self) -> list[WeightSummary]:
        """Under `quantize`: each weight's name in the model, its number of elements, and its format."""
        captured = (each for graph in self.graphs for each in graph.weights)
        return list({each.name: each for each in (*captured, *self.uncaptured)}.values())

    @property
    def rewrites(self) -> list[Formula]:
        """Those that changed the amount of work, each with its formulas, FLOPs and bytes before and after."""
        records = (record for graph in self.graphs for record in (*graph.joint_passes, *graph.passes))
        return [formula for record in records for formula in record.formulas]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page that needs no other file and no network."""
        page = render_page(self.graphs, self.breaks, self.uncaptured)
        Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return format_report(self.graphs, self.breaks, self.uncaptured)


def explain(
    model: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Runs `model(*args, **kwargs)` through the compiler under the caller's gradient mode, and times each kernel.

    If the outputs require gradients, the backward graphs are covered too. The effects are those of one forward call.
    """
    recorder = Recorder(options)
    with _reporting(recorder) as report, private_compilation(model, recorder.backend) as compiled:
        run_backward(compiled(*args, **(kwargs or {})), (args, kwargs))
    return report


@contextlib.contextmanager
def recording(options: Mapping[str, Any] | None = None) -> Iterator[Report]:
    """A report that grows by every graph of each `torch.compile(backend="kiln")` made inside the block.

    `options` win over those given to `torch.compile`.
    """
    recorder = Recorder(options)
    with _reporting(recorder) as report, replacing_backend("kiln", recorder.backend):
        yield report


@contextlib.contextmanager
def _reporting(recorder: Recorder) -> Iterator[Report]:
    report = Report(recorder.graphs, recorder.breaks)
    with recorder.breaks.from_dynamo(), listing_uncaptured(report.uncaptured, bool(recorder.overrides.get("quantize"))):
        yield report
