"""A study as policies and stopping rules see it: plain values, and no storage."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from .space import Params, Space

Value: TypeAlias = float | dict[str, float]  # A dictionary where there are several objectives.
Goal: TypeAlias = str | Mapping[str, str]
Bounds: TypeAlias = tuple[float | None, float | None]
WENT_ON = "It was paused, and went on as trial"  # Begins the note of such a trial, which counts as lost.
_SIGNS = {"minimize": 1, "maximize": -1}


class State(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"  # Between two steps, while others promise more.
    COMPLETED = "completed"
    STOPPED = "stopped"  # Early. Its value is the last that it reported.
    INFEASIBLE = "infeasible"
    FAILED = "failed"
    LOST = "lost"  # Its worker died or was interrupted. It does not count, and its parameters run again.

    def __repr__(self) -> str:
        return repr(self.value)


ENDED = State.COMPLETED, State.STOPPED, State.INFEASIBLE, State.FAILED


@dataclass(frozen=True)
class TrialRecord:
    number: int
    state: State
    params: Params
    value: Value | None = None  # The last one, or the best if the study says so.
    curve: Mapping[int, Value] = field(default_factory=dict)  # By step, in rising order.
    note: str | None = None  # Why it is infeasible or lost, or the traceback of its failure.
    worker: str | None = None
    first_attempt: int | None = None  # The number of the lost trial that it runs again.
    stop_requested: bool = False
    started: float = 0  # Seconds since 1970.
    ended: float | None = None
    in_outage: bool = False  # It is one of a run of failures that stopped the study.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)  # As of the step that its value is from.
    reports: int = 0  # Its own: the curve may begin with an earlier attempt's.
    seconds: float = 0  # That it has run, without its pauses.

    @property
    def origin(self) -> int:
        """The number of its first attempt."""
        return self.number if self.first_attempt is None else self.first_attempt

    @property
    def steps(self) -> int:
        """What it has taken from the study's budget. One that ends without any report counts as one."""
        return self.reports or self.state in ENDED

    @property
    def has_result(self) -> bool:
        """Whether a policy can learn from its value."""
        return self.state in (State.COMPLETED, State.STOPPED, State.PAUSED) and self.value is not None

    @property
    def is_complete(self) -> bool:
        """A stopped trial's value is not what its parameters give in a whole run."""
        return self.state == State.COMPLETED and self.value is not None


def _remembered(trial: TrialRecord, name: str, basis: object, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """A record never changes, and each decision reads all of them. A `Trial` may stand for its record."""
    memory = vars(getattr(trial, "record", trial))
    if name not in memory or memory[name][0] is not basis:
        memory[name] = basis, compute()
    return memory[name][1]


def positions(space: Space, trials: Sequence[TrialRecord]) -> np.ndarray:
    """A row of the unit cube for each, with NaN for a parameter that it lacks."""

    def row(trial: TrialRecord) -> np.ndarray:
        return _remembered(trial, "_position", space, lambda: np.array(space.to_unit(trial.params), float))

    return np.array(list(map(row, trials))).reshape(-1, len(space))


def curve_losses(spec: "StudySpec", trial: TrialRecord) -> np.ndarray:
    """A row for each step, and a column for each objective."""
    return _remembered(trial, "_losses", spec.goal, lambda: np.array(list(map(spec.losses, trial.curve.values()))))


@dataclass(frozen=True)
class StudySpec:
    space: Space
    goal: Goal = "minimize"
    seed: int = 0  # The same for every worker, for policies that follow one sequence.
    value: str = "last"  # Or "best": the step that scores a trial.
    constraints: Mapping[str, Bounds] = field(default_factory=dict)  # By metric.
    counts_seconds: bool = field(default=False, compare=False)  # This run's budget is time. It is not stored.

    def __post_init__(self) -> None:
        goals = list(self.goal.values()) if isinstance(self.goal, Mapping) else [self.goal]
        if not goals or not all(isinstance(goal, str) and goal in _SIGNS for goal in goals):
            raise ValueError(f"The goal is 'minimize', 'maximize' or a dictionary of those, not {self.goal!r}.")
        if self.value not in ("last", "best"):
            raise ValueError(f"`value` is 'last' or 'best', not {self.value!r}.")
        if self.value == "best" and len(goals) > 1:
            raise ValueError("With several objectives no step is the best, so `value` must be 'last'.")
        if not isinstance(self.constraints, Mapping):
            raise TypeError(
                f"`constraints` is a dictionary such as {{'latency': (None, 50)}}, not {self.constraints!r}."
            )
        object.__setattr__(self, "constraints", {name: _bounds(name, each) for name, each in self.constraints.items()})

    @property
    def objectives(self) -> list[str]:
        return list(self.goal) if isinstance(self.goal, Mapping) else ["value"]

    def losses(self, value: Any) -> list[float]:
        """A number for each objective, signed so that less is better."""
        if isinstance(self.goal, Mapping):
            return [_SIGNS[goal] * value[name] for name, goal in self.goal.items()]
        return [_SIGNS[self.goal] * value]

    def measures(self, trial: TrialRecord) -> Mapping[str, float]:
        """What constraints may name: its metrics and its objectives."""
        return {**trial.metrics, **(trial.value if isinstance(trial.value, dict) else {})}

    def meets(self, measures: Mapping[str, float | None], so_far: bool = False) -> bool:
        """A metric that is missing meets no constraint, unless it may be yet to come."""
        return all(
            so_far if (found := measures.get(name)) is None else _is_within(found, *bounds)
            for name, bounds in self.constraints.items()
        )

    def allows(self, trial: TrialRecord, so_far: bool = False) -> bool:
        return not self.constraints or self.meets(self.measures(trial), so_far)

    def contenders(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Those that can be the best. A best step was reached whether or not its trial ran on to the end."""
        scored = (each for each in trials if (each.has_result if self.value == "best" else each.is_complete))
        return list(filter(self.allows, scored))

    def pareto(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """The contenders that no other beats in one objective without losing in another, best first."""
        ranked = sorted(self.contenders(trials), key=lambda trial: self.losses(trial.value))
        if len(self.objectives) == 1:
            return [each for each in ranked if each.value == ranked[0].value]
        losses = np.array([self.losses(trial.value) for trial in ranked])
        front: list[int] = []
        for position, own in enumerate(losses):
            if not np.any(np.all(losses[front] <= own, axis=1) & np.any(losses[front] < own, axis=1)):
                front.append(position)
        return [ranked[position] for position in front]

    def to_json(self) -> dict[str, Any]:
        goal = self.goal if isinstance(self.goal, str) else dict(self.goal)
        stored: dict[str, Any] = {"space": self.space.to_json(), "goal": goal, "seed": self.seed}
        stored |= {"value": self.value} if self.value != "last" else {}
        return stored | ({"constraints": {k: list(v) for k, v in self.constraints.items()}} if self.constraints else {})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "StudySpec":
        scoring = stored.get("value", "last"), stored.get("constraints", {})
        return cls(Space.from_json(stored["space"]), stored["goal"], stored["seed"], *scoring)


def _bounds(name: str, given: Any) -> Bounds:
    is_pair = isinstance(name, str) and isinstance(given, tuple | list) and len(given) == 2
    if is_pair and all(each is None or (isinstance(each, Real) and not math.isnan(each)) for each in given):
        low, high = (None if each is None or math.isinf(each) else float(each) for each in given)
        if low is None or high is None or low <= high:
            return low, high
    raise ValueError(f"The constraint on {name!r} is a pair (low, high), with None for no bound, not {given!r}.")


def _is_within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or low <= value) and (high is None or value <= high)
