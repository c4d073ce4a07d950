"""A report as text."""

from collections.abc import Iterator, Sequence

from ..graph.editor import Formula
from ..graph.pipeline import PassRecord
from ..probes.wording import counted, short_line, short_operators
from ..weights.summary import WeightSummary
from .summary import GraphSummary, Launches, as_patterns, by_format, by_time

NO_GRAPH = "No graph was compiled: no tensor operation that Dynamo can trace reached the kiln backend."
_WIDEST = 110


def format_report(graphs: Sequence[GraphSummary], breaks: Sequence[str], uncaptured: Sequence[WeightSummary]) -> str:
    sections = ["\n".join(_graph_lines(graph, number)) for number, graph in enumerate(graphs, 1)] or [NO_GRAPH]
    if uncaptured:
        names = as_patterns(each.name for each in uncaptured)
        sections.insert(0, "\n  ".join([f"{uncaptured_headline(uncaptured)}:", *map(_clipped, names)]))
    if breaks:
        lines = ("  " + short_line(each).replace("\n", "\n      ") for each in breaks)
        sections.insert(0, "\n".join([f"{breaks_headline(breaks)}:", *lines]))
    return "\n\n".join(sections)


def breaks_headline(breaks: Sequence[str]) -> str:
    return f"Part of the program runs in eager, at {counted(len(breaks), 'graph break')}"


def uncaptured_headline(uncaptured: Sequence[WeightSummary]) -> str:
    return f"{sum(each.elements for each in uncaptured):,} weights are not quantized, since no graph reads them"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{1 if unit == 'us' else 2}f} {unit}"


def arena_size(graph: GraphSummary) -> str:
    return f"{graph.arena_bytes:,} bytes" if isinstance(graph.arena_bytes, int) else "sized at run time"


def savings(formula: Formula) -> str:
    return "FLOPs {:,} -> {:,}, bytes {:,} -> {:,}".format(*formula.flops, *formula.bytes)


def headline(graph: GraphSummary) -> str:
    distinct = len({kernel.name for kernel in graph.kernels})
    return (
        ("" if graph.seconds is None else f"{duration(graph.seconds)}, ")
        + f"{counted(len(graph.kernels), 'launch', 'es')} of {counted(distinct, 'kernel')} in "
        f"{counted(graph.native_calls, 'native call')}, {counted(len(graph.fallbacks), 'fallback')}, "
        f"arena {arena_size(graph)}"
    )


def _graph_lines(graph: GraphSummary, number: int) -> Iterator[str]:
    yield f"Graph {number} ({graph.role}): {headline(graph)}"
    yield from _pass_lines("Passes on forward and backward together", graph.joint_passes)
    yield from _pass_lines("Passes", graph.passes)
    if graph.weights:
        yield "\nWeights (format, share, names)"
    for each in by_format(graph.weights):
        yield f"  {each.format:<13}{each.share:>8.1%}  {each.reason}".rstrip()
        yield from (f"{'':25}{_clipped(name)}" for name in each.names)
    if graph.layers:
        yield "\nLayers (type, relative error, weight)"
    for layer in graph.layers:
        error = "" if layer.error is None else f"{layer.error:.1e}"
        notes = (
            layer.module,
            f"{short_operators([layer.operator])} {layer.weight}",
            layer.line and short_line(layer.line),
            layer.reason,
        )
        yield f"  {layer.kind:<13}{error:>8}  {'  '.join(_clipped(note) for note in notes if note)}"
    margin = " " * 26
    if graph.kernels:
        yield "\nKernels" + ("" if graph.seconds is None else ", slowest first")
    for launches in by_time(graph.kernels, graph):
        kernel = launches.first
        results = ", ".join(kernel.results) or "only checks its operands"
        yield f"{_cost(launches)}{_clipped(short_operators(kernel.operators))} -> {_clipped(results)}"
        if launches.modules:
            yield margin + _clipped(", ".join(launches.modules))
        yield margin + "  ".join([kernel.name, *(_clipped(short_line(line)) for line in kernel.lines[:1])])
    if graph.fallbacks:
        yield "\nLeft to ATen"
    for calls in by_time(graph.fallbacks, graph):
        yield f"{_cost(calls)}{calls.first.operator}: {calls.first.reason}"
        if calls.first.line:
            yield margin + _clipped(short_line(calls.first.line))


def _pass_lines(title: str, passes: Sequence[PassRecord]) -> Iterator[str]:
    if active := [record for record in passes if record.rewrites]:
        yield f"\n{title} (nodes before and after)"
    for record in active:
        rules = ", ".join(f"{rule} x{count}" for rule, count in record.rewrites.items())
        yield f"  {record.name:<20}{record.nodes_before:>5} ->{record.nodes_after:>5}  {rules}"
        for formula in record.formulas:
            for before, after in formula.texts:
                yield f"      {before}\n   -> {after}"
            yield f"      {savings(formula)}" + (f"  {_clipped(short_line(formula.line))}" if formula.line else "")


def _cost(launches: Launches) -> str:
    share = "" if launches.share is None else f"{launches.share:.1%}"
    return f"{duration(launches.seconds):>11}{share:>7}{len(launches.all):>5} x "


def _clipped(text: str) -> str:
    return text if len(text) <= _WIDEST else f"{text[: _WIDEST - 3]}..."
