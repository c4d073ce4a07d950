"""Each plot draws on one pair of axes. It returns why it is empty, if it is."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.ticker import PercentFormatter

from ..records import State, TrialRecord
from .scales import is_log, label_counts, label_values, plain, scale_of, spread
from .view import OUTSIDE, View

_COLOURS = {  # In the order of drawing.
    OUTSIDE: "#b9bfc8",
    "stopped": "#646b76",
    "paused": "#8b46c9",
    "completed": "#1f62d0",
    "infeasible": "#c0273c",
    "failed": "#c0273c",
    "running": "#0b8a6c",
}
_BEST = "#d9570f"
_NO_RESULT = "No trial has a result yet."
_MAX_CURVES, _MAX_STEPS, _MAX_BARS = 150, 300, 15
_MANY = 1000  # Points, which are then drawn smaller.

Place = Callable[[TrialRecord], tuple[float, float]]


def history(axes: Axes, view: View) -> str | None:
    if not view.results:
        return _NO_RESULT
    _scatter(axes, view, view.results, lambda trial: (trial.number, view.of(trial.value)))
    records: list[TrialRecord] = []
    for trial in view.contenders:
        if not records or view.loss(trial) < view.loss(records[-1]):
            records.append(trial)
    if records:
        numbers = [*(trial.number for trial in records), view.trials[-1].number]
        values = [view.of(trial.value) for trial in [*records, records[-1]]]
        axes.step(numbers, values, where="post", color=_BEST, label="best so far")
    if barren := [trial.number for trial in view.trials if trial.state in (State.FAILED, State.INFEASIBLE)]:
        edge = axes.get_xaxis_transform()
        axes.plot(barren, [0.02] * len(barren), "^", color=_COLOURS["failed"], ms=4, transform=edge, label="no result")
    label_counts(axes, "x", "trial")
    label_values(axes, "y", view.objective, [view.of(trial.value) for trial in view.results])
    return None


def curves(axes: Axes, view: View) -> str | None:
    # A lost trial's curve is taken over by its next attempt.
    having = [trial for trial in view.trials if trial.curve and trial.state != State.LOST]
    if not having:
        return "No trial has yielded or reported a value yet."
    ranked = sorted(having, key=lambda trial: view.loss(trial) if trial.has_result else np.inf)
    top = _MAX_CURVES // 3
    shown = [*ranked[:top], *spread(ranked[top:], _MAX_CURVES - top)]

    def line(trial: TrialRecord) -> list[tuple[float, float]]:
        return [(step, view.of(value)) for step, value in spread(list(trial.curve.items()), _MAX_STEPS)]

    values = []
    for group, colour in _COLOURS.items():
        if lines := [line(trial) for trial in shown if view.group(trial) == group]:
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.8, alpha=0.55, label=group))
            _dots(axes, [each[-1] for each in lines], s=5, color=colour)  # Or one step would show as nothing.
            values += [value for each in lines for _, value in each]
    if view.best and view.best.curve:
        axes.plot(*zip(*line(view.best)), color=_BEST, linewidth=2, label="best")
    if len(shown) < len(having):
        axes.set_title(f"{len(shown)} of {len(having):,} trials", loc="right", fontsize="small")
    label_counts(axes, "x", "step")
    label_values(axes, "y", view.objective, values)
    return None


def importances(axes: Axes, view: View) -> str | None:
    if not view.shares:
        return "The results so far do not tell the parameters apart."
    names = [name for name in view.shares if name in view.params] if view.params else list(view.shares)[:_MAX_BARS]
    shares = [view.shares[name] for name in names]
    bars = axes.barh(range(len(names)), shares, color=_COLOURS["completed"], height=0.6)
    axes.bar_label(bars, [f"{share:.0%}" for share in shares], padding=3)
    axes.set_yticks(range(len(names)), [plain(name, 20) for name in names])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set(xlabel=f"share in {plain(view.objective)}", xmargin=0.18, ylim=(len(names) - 0.5, -0.5))
    return None


def pareto(axes: Axes, view: View, against: str) -> str | None:
    if not (results := [trial for trial in view.results if trial.is_complete]):
        return "No trial has run to its end yet."

    def place(trial: TrialRecord) -> tuple[float, float]:
        return view.of(trial.value, against), view.of(trial.value)

    _scatter(axes, view, results, place, marks_best=False)
    if front := view.spec.pareto(results):
        _dots(axes, map(place, front), s=24, color=_BEST, label="Pareto front")
    across, up = zip(*map(place, results))
    label_values(axes, "x", against, across)
    label_values(axes, "y", view.objective, up)
    return None


def slice_(axes: Axes, view: View, name: str) -> str | None:
    if not (having := [trial for trial in view.results if name in trial.params]):
        return f"No trial with {plain(name)} has a result yet."
    scale = scale_of(name, view.spec.space[name], [trial.params[name] for trial in having])
    _scatter(axes, view, having, lambda trial: (scale.place(trial.params[name]), view.of(trial.value)))
    scale.label(axes, "x")
    label_values(axes, "y", view.objective, [view.of(trial.value) for trial in view.results])
    return None


def contour(axes: Axes, view: View, across: str, up: str) -> str | None:
    having = [trial for trial in view.results if across in trial.params and up in trial.params]
    x, y = (scale_of(name, view.spec.space[name], [each.params[name] for each in having]) for name in (across, up))
    (columns, x_values), (rows, y_values) = zip(*x.grid()), zip(*y.grid())
    heights = view.landscape.over({across: x_values, up: y_values})
    if heights is None or np.isnan(heights).all():
        return f"Too few results differ that have both {plain(across)} and {plain(up)}."
    low, high = np.nanmin(heights), np.nanmax(heights)
    is_wide = is_log([low, high])
    levels = np.geomspace(low, high, 13) if is_wide else 12
    goal = view.spec.goal if isinstance(view.spec.goal, str) else view.spec.goal[view.objective]
    colours = "Blues_r" if goal == "minimize" else "Blues"  # Darker is better.
    filled = axes.contourf(columns, rows, heights, levels, cmap=colours, norm=LogNorm() if is_wide else None)
    bar = axes.inset_axes((1.03, 0, 0.04, 1))
    axes.figure.colorbar(filled, cax=bar, label=plain(view.objective), format="%.4g")

    def place(trial: TrialRecord) -> tuple[float, float]:
        return x.place(trial.params[across]), y.place(trial.params[up])

    _dots(axes, map(place, spread(having, _MANY)), s=9, color="white", edgecolors="black", linewidths=0.4)
    _mark_best(axes, view, having, place)
    x.label(axes, "x")
    y.label(axes, "y")
    return None


def _scatter(axes: Axes, view: View, trials: Sequence[TrialRecord], place: Place, marks_best: bool = True) -> None:
    groups = list(map(view.group, trials))
    for group, colour in _COLOURS.items():
        if points := [place(trial) for trial, own in zip(trials, groups) if own == group]:
            size, marker = 5 if len(trials) > _MANY else 18, "X" if group == OUTSIDE else "o"
            _dots(axes, points, s=size, marker=marker, color=colour, alpha=0.75, linewidths=0, label=group)
    if marks_best:
        _mark_best(axes, view, trials, place)


def _mark_best(axes: Axes, view: View, trials: Sequence[TrialRecord], place: Place) -> None:
    if view.best and any(trial is view.best for trial in trials):
        _dots(axes, [place(view.best)], s=110, marker="*", color=_BEST, zorder=3, clip_on=False, label="best")


def _dots(axes: Axes, points: Iterable[tuple[float, float]], **style: Any) -> None:
    across, up = zip(*points)
    axes.scatter(across, up, **style)
