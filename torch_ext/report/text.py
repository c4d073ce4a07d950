"""A report as text."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from .summary import GraphSummary


def format_report(graphs: Sequence[GraphSummary]) -> str:
    if not graphs:
        return "Dynamo captured no graph: the call ran no tensor operation that it can trace."
    return "\n\n".join("\n".join(_graph_lines(graph, number)) for number, graph in enumerate(graphs, 1))


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{'' if count == 1 else plural}"


def headline(graph: GraphSummary) -> str:
    distinct = len({kernel.name for kernel in graph.kernels})
    arena = f"{graph.arena_bytes:,} bytes" if isinstance(graph.arena_bytes, int) else "sized at run time"
    return (
        f"{counted(len(graph.kernels), 'launch', 'es')} of {counted(distinct, 'kernel')} in "
        f"{counted(graph.native_calls, 'native call')}, {counted(len(graph.fallbacks), 'fallback')}, arena {arena}"
    )


def short_operators(operators: Sequence[str]) -> str:
    names = [operator.split(".")[1] if operator.startswith("aten.") else operator for operator in operators]
    runs = ((name, len(list(run))) for name, run in itertools.groupby(names))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)


def _graph_lines(graph: GraphSummary, number: int) -> Iterator[str]:
    yield f"Graph {number} ({graph.role}): {headline(graph)}"
    yield "\nPasses (nodes before and after)"
    for record in graph.passes:
        rules = ", ".join(f"{rule} x{count}" for rule, count in record.rewrites.items()) or "nothing to do"
        yield f"  {record.name:<17}{record.nodes_before:>5} ->{record.nodes_after:>5}  {rules}"
    if graph.kernels:
        yield "\nKernels"
    launches = Counter(kernel.name for kernel in graph.kernels)
    for kernel in graph.kernels:
        if count := launches.pop(kernel.name, 0):
            yield f"  {count:>3} x {kernel.kind:<11} {short_operators(kernel.operators)} -> {', '.join(kernel.results)}"
            yield from (f"{'':20}{line}" for line in kernel.lines[:1])
    if graph.fallbacks:
        yield "\nLeft to ATen"
    for fallback, count in Counter(graph.fallbacks).items():
        yield f"  {count:>3} x {fallback.operator}: {fallback.reason}"
        if fallback.line:
            yield f"{'':8}{fallback.line}"
