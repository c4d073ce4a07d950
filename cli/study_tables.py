"""Studies for a terminal."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

import typer

from torchkiln.tuning import StudySpec, TrialRecord
from torchkiln.tuning.export import objective_values, parameter_names
from torchkiln.tuning.records import Bounds
from torchkiln.tuning.storage.store import StudyRow

from .messages import visible
from .tables import print_table

_LONGEST_NOTE = 60
_MAX_METRIC_COLUMNS = 4  # Beside those that constraints name.


def print_studies(rows: Sequence[StudyRow]) -> None:
    if not rows:
        typer.echo("There are no studies yet.")
        return
    print_table(
        ["name", "trials", "goal", "parameters", "created"],
        ([r.name, r.trials, _goal(r.spec), ", ".join(r.spec["space"]), _moment(r.created)] for r in rows),
    )


def print_study(name: str, spec: StudySpec, trials: Sequence[TrialRecord], silent: Collection[int], limit: int) -> None:
    typer.echo(visible(f"{name}: {_goal(spec.to_json())}; {count_states(trials, silent)}"))
    for key, parameter in spec.space.items():
        conditions = "".join(f", when {parent} in {list(values)}" for parent, values in parameter.conditions.items())
        typer.echo(visible(f"  {key} = {parameter!r}{conditions}"))
    if not trials:
        return
    front = {each.number for each in spec.pareto(trials)}
    contenders = {each.number for each in spec.contenders(trials)}
    results = [each for each in trials if each.has_result]
    results.sort(key=lambda each: (each.number not in front, each.number not in contenders, spec.losses(each.value)))
    shown = [*results, *(each for each in reversed(trials) if not each.has_result)][:limit]
    names = parameter_names(spec, shown)
    others = dict.fromkeys(key for each in shown for key in each.metrics if key not in spec.constraints)
    metrics = [*(key for key in spec.constraints if key not in spec.objectives), *list(others)[:_MAX_METRIC_COLUMNS]]
    has_curves = any(each.curve for each in shown)

    def row(trial: TrialRecord) -> list[Any]:
        note = (trial.note or "").strip().rpartition("\n")[2]  # A traceback ends with its message.
        if not note and trial.has_result and not spec.allows(trial, so_far=not trial.is_complete):
            note = "outside the constraints"
        return [
            *(f"{trial.number}{'*' if trial.number in front else ''}", _state(trial, silent)),
            *("" if value is None else value for value in objective_values(spec, trial)),
            *(trial.params.get(key, "") for key in names),
            *(trial.metrics.get(key, "") for key in metrics),
            *[len(trial.curve)] * has_curves,
            note if len(note) <= _LONGEST_NOTE else note[: _LONGEST_NOTE - 3] + "...",
        ]

    typer.echo()
    print_table(
        ["trial", "state", *spec.objectives, *names, *metrics, *["steps"] * has_curves, "note"], map(row, shown)
    )
    if front:
        typer.echo(f"\n* {'on the Pareto front' if len(spec.objectives) > 1 else 'the best'}")
    if len(others) > _MAX_METRIC_COLUMNS:
        typer.echo("For the other metrics, pass --trial or export the study.")
    if len(shown) < len(trials):
        typer.echo(f"{len(trials) - len(shown):,} more; raise --limit to see them.")


def print_trial(trial: TrialRecord, silent: Collection[int]) -> None:
    facts = {"trial": trial.number, "state": _state(trial, silent), "value": trial.value, "params": trial.params}
    facts |= {"metrics": dict(trial.metrics) or None, "attrs": dict(trial.attrs) or None}
    facts |= {"curve": dict(trial.curve) or None, "seconds": round(trial.seconds, 3) or None}
    facts |= {"worker": trial.worker, "started": _moment(trial.started)}
    facts |= {"ended": trial.ended and _moment(trial.ended), "note": trial.note}
    for name, fact in facts.items():
        if fact is not None:
            typer.echo(visible(f"{name:9}{fact}"))


def count_states(trials: Sequence[TrialRecord], silent: Collection[int]) -> str:
    states = Counter(_state(each, silent) for each in trials)
    return ", ".join(f"{count:,} {state}" for state, count in states.most_common()) or "no trials"


def _state(trial: TrialRecord, silent: Collection[int]) -> str:
    """A dead worker's trial is stored as running until another worker claims one."""
    return "silent" if trial.number in silent else trial.state


def _goal(spec: Mapping[str, Any]) -> str:
    """Of a spec as it is stored."""
    goal = spec["goal"]
    parts = [goal] if isinstance(goal, str) else [f"{way} {name}" for name, way in goal.items()]
    parts += ["by the best step"] * (spec.get("value") == "best")
    return ", ".join([*parts, *(_constraint(*each) for each in spec.get("constraints", {}).items())])


def _constraint(name: str, bounds: Bounds) -> str:
    low, high = bounds
    return ("" if low is None else f"{low:g} <= ") + name + ("" if high is None else f" <= {high:g}")


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
