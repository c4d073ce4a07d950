"""Results as Markdown tables."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .accuracy import TOLERANCE
from .memory import RESOLUTION_BYTES
from .results import Result, Settings


class Column(NamedTuple):
    title: str
    value: Callable[[Result], float | None]
    format: str
    worst: Callable[[Sequence[float]], float] | None = None
    averaged: bool = False


def report(results: Sequence[Result], settings: Settings) -> str:
    sections = [
        ("Speed", _speed_columns(settings)),
        ("First call", _first_call_columns(settings)),
        ("Peak memory beyond weights and inputs", _memory_columns(settings)),
    ]
    parts = []
    for title, columns in sections:
        if rows := tabulate(results, columns):
            parts += [f"### {title}", _render(rows)]
    if notes := [f"- {note}" for result in results for note in _notes(result, settings)]:
        parts.append("\n".join(notes))
    return "\n\n".join(parts)


def tabulate(results: Sequence[Result], columns: Sequence[Column]) -> list[list[str]]:
    """A header, a row a workload and two rows of summary; without the columns that nothing was measured for."""
    table = [["workload", *(result.workload for result in results), "geometric mean", "worst"]]
    for column in columns:
        values = [column.value(result) for result in results]
        if known := [value for value in values if value is not None]:
            # A summary that left out the workloads that failed would flatter.
            complete = len(known) == len(values)
            values.append(statistics.geometric_mean(known) if complete and column.averaged else None)
            values.append(column.worst(known) if complete and column.worst else None)
            table.append([column.title, *("" if value is None else column.format.format(value) for value in values)])
    return [list(row) for row in zip(*table)] if len(table) > 1 else []


def _speed_columns(settings: Settings) -> list[Column]:
    def milliseconds(role: str, name: str) -> Column:
        return Column(f"{name} ms", lambda r: 1e3 * statistics.median(r.times[role]) if r.times else None, "{:.4g}")

    return [
        *(milliseconds(role, backend or role) for role, backend in settings.backends.items()),
        Column("over eager", lambda r: r.speedup("eager"), "{:.2f}x", min, averaged=True),
        Column(f"over {settings.rival}", lambda r: r.speedup("rival"), "{:.2f}x", min, averaged=True),
        Column("error", lambda r: r.errors.get("challenger"), "{:.1e}", max),
        Column("ATen calls", lambda r: None if r.operators is None else sum(r.operators.values()), "{}", max),
    ]


def _first_call_columns(settings: Settings) -> list[Column]:
    return [
        Column(f"{settings.rival} s", lambda r: r.cold_seconds.get("rival"), "{:.1f}"),
        Column(f"{settings.challenger} s", lambda r: r.cold_seconds.get("challenger"), "{:.1f}"),
        _share_of("rival", settings.rival, lambda r: r.cold_seconds),
        Column("builds", lambda r: r.cold_builds, "{}"),
        Column("second process s", lambda r: r.warm_seconds, "{:.1f}"),
        Column("its builds", lambda r: r.warm_builds, "{}", max),
    ]


def _memory_columns(settings: Settings) -> list[Column]:
    def mebibytes(role: str, name: str) -> Column:
        return Column(f"{name} MiB", lambda r: r.peak_bytes[role] / 2**20 if r.peak_bytes else None, "{:.1f}")

    def resolved(result: Result) -> dict[str, float]:
        return {role: max(size, RESOLUTION_BYTES) for role, size in result.peak_bytes.items()}

    return [
        *(mebibytes(role, backend or role) for role, backend in settings.backends.items()),
        _share_of("eager", "eager", resolved),
        _share_of("rival", settings.rival, resolved),
    ]


def _share_of(role: str, name: str, figures: Callable[[Result], dict[str, float]]) -> Column:
    def share(result: Result) -> float | None:
        by_role = figures(result)
        return by_role["challenger"] / by_role[role] if by_role else None

    return Column(f"of {name}'s", share, "{:.2f}", max, averaged=True)


def _notes(result: Result, settings: Settings) -> list[str]:
    notes = []
    if result.failure:
        notes.append(f"{result.workload} FAILED: {result.failure.splitlines()[0]}")
    if result.errors.get("rival", 0) > TOLERANCE:
        notes.append(f"{result.workload}: {settings.rival}'s own relative error is {result.errors['rival']:.1e}")
    if result.operators:
        calls = ", ".join(f"{name.removeprefix('aten::')} x{count}" for name, count in result.operators.items())
        notes.append(f"{result.workload} leaves to ATen: {calls}")
    return notes


def _render(rows: list[list[str]]) -> str:
    heading, *lines = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([heading, "|---|" + "--:|" * (len(rows[0]) - 1), *lines])
