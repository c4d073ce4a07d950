"""The facts of a compilation that a report shows."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ..compiler import Compilation
from ..graph.nodes import module_path
from ..graph.pipeline import PassRecord
from ..ir.program import Call
from ..ir.tensor import Origin
from ..loops.ir import Kernel, Loop, flatten
from ..loops.text import format_kernel
from ..probes.precision import LayerSummary, summarize_layers, summarize_weights
from ..probes.timing import Timings
from ..probes.wording import operators_of, type_of
from ..runtime.plan import ARENA, LaunchPlan
from ..weights.summary import WeightSummary
from .nodes import NodeSummary, nodes_after, nodes_before


@dataclass(frozen=True)
class KernelSummary:
    """One launch of a kernel."""

    name: str
    kind: str  # "elementwise", "reduction", "scatter", or a routine, such as "matmul".
    operators: list[str]  # The ATen operators that it computes.
    results: list[str]  # What it writes, as `float32[8, 128]`.
    lines: list[str]  # Where those operators are in the user's code.
    loops: str
    source: str
    nodes: list[str]  # The names of the graph nodes that it computes.
    seconds: float | None
    modules: list[str]  # The paths of those that it computes a part of. A routine's own comes first.

    @property
    def identity(self) -> Hashable:
        return self.name


@dataclass(frozen=True)
class Fallback:
    operator: str
    reason: str
    line: str | None
    node: str
    seconds: float | None
    modules: list[str]

    @property
    def identity(self) -> Hashable:
        return self.operator, self.reason, self.line


@dataclass(frozen=True)
class GraphSummary:
    role: str
    passes: list[PassRecord]
    joint_passes: list[PassRecord]  # For a forward graph: those that ran before it was cut from its backward.
    kernels: list[KernelSummary]
    fallbacks: list[Fallback]
    native_calls: int
    arena_bytes: int | str
    seconds: float | None  # For one call of the whole graph.
    before: list[NodeSummary]
    after: list[NodeSummary]
    layers: list[LayerSummary]  # Under `quantize`, as is the next.
    weights: list[WeightSummary]


@dataclass(frozen=True)
class FormatShare:
    """The weights that ended in one format for one reason."""

    format: str
    share: float  # Of the number of all the weights.
    names: list[str]
    reason: str


def as_patterns(paths: Iterable[str]) -> list[str]:
    """Those of repeated layers stand once, with * for their numbers."""
    alike: dict[str, dict[str, None]] = defaultdict(dict)
    for path in paths:
        alike[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", path)][path] = None
    return [pattern if len(found) > 1 else next(iter(found)) for pattern, found in alike.items()]


def by_format(weights: Sequence[WeightSummary]) -> list[FormatShare]:
    groups: dict[tuple[str, str], list[WeightSummary]] = defaultdict(list)
    for each in weights:
        groups[each.format, each.reason].append(each)
    total, shares = sum(each.elements for each in weights) or 1, []
    for (format, reason), members in groups.items():
        names = as_patterns(each.name for each in members)
        shares.append(FormatShare(format, sum(each.elements for each in members) / total, names, reason))
    return sorted(shares, key=lambda each: -each.share)


Work = TypeVar("Work", KernelSummary, Fallback)


@dataclass(frozen=True)
class Launches(Generic[Work]):
    """All launches of one kernel, or all equal fallbacks, in one graph."""

    all: list[Work]
    seconds: float | None
    share: float | None  # Of the time of all the graph's kernels and fallbacks.

    @property
    def first(self) -> Work:
        return self.all[0]

    @property
    def modules(self) -> list[str]:
        return as_patterns(path for each in self.all for path in each.modules)


def by_time(work: Sequence[Work], graph: GraphSummary) -> list[Launches[Work]]:
    groups: dict[Hashable, list[Work]] = defaultdict(list)
    for each in work:
        groups[each.identity].append(each)
    if not (total := _seconds(graph.kernels) + _seconds(graph.fallbacks)):
        return [Launches(group, None, None) for group in groups.values()]
    slowest_first = sorted(groups.values(), key=_seconds, reverse=True)
    return [Launches(group, _seconds(group), _seconds(group) / total) for group in slowest_first]


def _seconds(work: Sequence[KernelSummary | Fallback]) -> float:
    return sum(each.seconds or 0 for each in work)


def summarize(
    compilation: Compilation, timings: Timings | None = None, inputs: Sequence[Any] | None = None
) -> GraphSummary:
    seconds = timings.steps if timings else {}
    kernels = operators_of(compilation)
    paths = {node.name: path for node in compilation.module.graph.nodes if (path := module_path(node))}
    calls = [step for step in compilation.steps if isinstance(step, Call)]
    return GraphSummary(
        role=compilation.role,
        passes=compilation.history.passes,
        joint_passes=compilation.joint.passes if compilation.joint and compilation.role == "forward" else [],
        kernels=[
            _summarize_kernel(kernel, compilation, names, seconds.get(kernel), paths)
            for kernel, names in kernels.items()
        ],
        fallbacks=[
            Fallback(
                call.origin.operator,
                call.reason,
                call.origin.line,
                call.origin.node,
                seconds.get(call),
                _modules([call.origin], paths),
            )
            for call in calls
            if call.reason
        ],
        native_calls=len(compilation.plan.native_segments),
        arena_bytes=_arena_bytes(compilation.plan),
        seconds=timings.whole if timings else None,
        before=nodes_before(compilation),
        after=nodes_after(compilation),
        layers=summarize_layers(compilation, inputs),
        weights=summarize_weights(compilation),
    )


def _arena_bytes(plan: LaunchPlan) -> int | str:
    """Of all devices together."""
    layouts = (layout for segment in plan.segments for layout in segment.allocate)
    sizes = [plan.arena_bytes, *(layout.shape[0] for layout in layouts if layout.name.startswith(ARENA))]
    fixed = [size for size in sizes if isinstance(size, int)]
    return sum(fixed) if fixed == sizes else " + ".join(str(size) for size in sizes if size)


def _summarize_kernel(
    kernel: Kernel, compilation: Compilation, operators: list[str], seconds: float | None, paths: Mapping[str, str]
) -> KernelSummary:
    source = compilation.sources[kernel]
    return KernelSummary(
        name=source.name,
        kind=_kind(kernel),
        operators=operators,
        results=list(map(type_of, kernel.writes)),
        lines=list(dict.fromkeys(origin.line for origin in kernel.origins if origin.line)),
        loops=format_kernel(kernel),
        source=source.text,
        nodes=list(dict.fromkeys(origin.node for origin in kernel.origins)),
        seconds=seconds,
        modules=_modules(kernel.origins, paths),
    )


def _modules(origins: Sequence[Origin], paths: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(paths[origin.node] for origin in origins if origin.node in paths))


def _kind(kernel: Kernel) -> str:
    if kernel.routine_name:
        return kernel.routine_name
    if any(isinstance(statement, Loop) and statement.accumulators for statement in flatten(kernel.body)):
        return "reduction"
    return "scatter" if kernel.overwrites else "elementwise"
