"""The facts of a compilation that a report shows."""

from dataclasses import dataclass

from ..compiler import Compilation
from ..graph.pipeline import PassRecord
from ..ir.dtypes import name_of
from ..ir.index import render
from ..ir.program import Call
from ..ir.tensor import Buffer
from ..loops.ir import Kernel, Loop, flatten
from ..loops.text import format_kernel


@dataclass(frozen=True)
class KernelSummary:
    name: str
    kind: str  # "elementwise", "reduction", "scatter", or a routine, such as "matmul".
    operators: list[str]  # The ATen operators that it computes.
    results: list[str]  # What it writes, as `float32[8, 128]`.
    lines: list[str]  # Where those operators are in the user's code.
    loops: str
    source: str


@dataclass(frozen=True)
class Fallback:
    operator: str
    reason: str
    line: str | None


@dataclass(frozen=True)
class GraphSummary:
    role: str
    passes: list[PassRecord]
    kernels: list[KernelSummary]
    fallbacks: list[Fallback]
    native_calls: int
    arena_bytes: int | str


def summarize(compilation: Compilation) -> GraphSummary:
    kernels = [_summarize_kernel(step, compilation) for step in compilation.steps if isinstance(step, Kernel)]
    calls = [step for step in compilation.steps if isinstance(step, Call)]
    fallbacks = [Fallback(call.origin.operator, call.reason, call.origin.line) for call in calls if call.reason]
    plan = compilation.plan
    return GraphSummary(compilation.role, compilation.passes, kernels, fallbacks, len(plan.stretches), plan.arena_bytes)


def _summarize_kernel(kernel: Kernel, compilation: Compilation) -> KernelSummary:
    source = compilation.sources[kernel]
    operators = list({origin.node: origin.operator for origin in kernel.origins}.values())
    lines = list(dict.fromkeys(origin.line for origin in kernel.origins if origin.line))
    results = list(map(_describe, kernel.writes))
    return KernelSummary(source.name, _kind(kernel), operators, results, lines, format_kernel(kernel), source.text)


def _kind(kernel: Kernel) -> str:
    if kernel.routine:
        return kernel.routine.contraction.routine
    if any(isinstance(statement, Loop) and statement.accumulators for statement in flatten(kernel.body)):
        return "reduction"
    return "scatter" if kernel.overwrites else "elementwise"


def _describe(buffer: Buffer) -> str:
    return f"{name_of(buffer.dtype)}[{', '.join(map(render, buffer.shape))}]"
