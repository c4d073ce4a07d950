"""Optuna's trials as records."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from ..records import Goal, State, TrialRecord, Value
from ..space import Params


def to_goal(directions: Sequence[StudyDirection]) -> Goal:
    goals = [each.name.lower() for each in directions]
    return goals[0] if len(goals) == 1 else {f"objective {index}": goal for index, goal in enumerate(goals)}


def to_records(trials: Sequence[FrozenTrial], params: Mapping[int, Params], goal: Goal) -> list[TrialRecord]:
    """`params` are by trial number. Constraints become metrics, which are met at 0 or less."""
    rescale, constraints = _scale_of_values(trials), {each.number: _constraints(each) for each in trials}
    # Optuna takes a trial to meet a constraint that it does not have.
    slack: dict[str, float] = {}
    for name, excess in (item for each in constraints.values() for item in each.items()):
        slack[name] = min(slack.get(name, 0), excess if math.isfinite(excess) else 0)
    records = []
    for trial in (each for each in trials if params[each.number]):
        points = _finite_points(trial)
        curve = dict(zip(points, rescale(list(points.values()))))
        state, value = _outcome(trial, curve, goal)
        metrics = (slack if state is State.COMPLETED else {}) | constraints[trial.number]
        records.append(TrialRecord(trial.number, state, params[trial.number], value, curve, metrics=metrics))
    return records


def _outcome(trial: FrozenTrial, curve: Mapping[int, float], goal: Goal) -> tuple[State, Value | None]:
    if trial.state == TrialState.COMPLETE and all(map(math.isfinite, trial.values)):
        return State.COMPLETED, trial.value if isinstance(goal, str) else dict(zip(goal, trial.values))
    if trial.state == TrialState.PRUNED and trial.last_step in curve and isinstance(goal, str):
        return State.STOPPED, curve[trial.last_step]
    if trial.state in (TrialState.COMPLETE, TrialState.PRUNED):  # It has diverged, or was refused before any report.
        return State.INFEASIBLE, None
    return State.FAILED if trial.state == TrialState.FAIL else State.RUNNING, None


def _finite_points(trial: FrozenTrial) -> dict[int, float]:
    return {step: value for step, value in sorted(trial.intermediate_values.items()) if math.isfinite(value)}


def _scale_of_values(trials: Sequence[FrozenTrial]) -> Callable[[list[float]], list[float]]:
    """An objective may report one measure and return another. This matches their quantiles over the whole runs."""
    whole = (each for each in trials if each.state == TrialState.COMPLETE and each.intermediate_values)
    pairs = np.array([(each.intermediate_values[each.last_step], each.values[0]) for each in whole]).reshape(-1, 2)
    ends, values = np.sort(pairs[np.isfinite(pairs).all(axis=1)], axis=0).T
    if np.array_equal(ends, values):
        return lambda reported: reported
    slope = np.ptp(values) / np.ptp(ends) if np.ptp(ends) and np.ptp(values) else 1

    def rescale(reported: list[float]) -> list[float]:
        beyond = reported - np.clip(reported, ends[0], ends[-1])
        return (np.interp(reported, ends, values) + slope * beyond).tolist()

    return rescale


def _constraints(trial: FrozenTrial) -> dict[str, float]:
    # Before Optuna 5 they are a list among the system's attributes.
    named = (
        trial.constraints
        if hasattr(trial, "constraints")
        else dict(enumerate(trial.system_attrs.get("constraints") or ()))
    )
    return {f"constraint {name}": float(value) for name, value in named.items()}
