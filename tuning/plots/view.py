"""A study by one of its objectives: what its plots share, each computed once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..importance import importances
from ..records import StudySpec, TrialRecord
from .landscape import Landscape
from .scales import drawn

OUTSIDE = "outside constraints"


@dataclass(eq=False)
class View:
    spec: StudySpec
    trials: Sequence[TrialRecord]
    objective: str
    params: Sequence[str] | None  # Those that the user asked for.

    def of(self, value: Any, objective: str | None = None) -> float:
        """Where it is drawn."""
        return drawn(value[objective or self.objective] if isinstance(value, dict) else value)

    @cached_property
    def narrowed(self) -> StudySpec:
        """With only this objective. The others stay in the trials' values, for the constraints."""
        goal = self.spec.goal
        return self.spec if isinstance(goal, str) else replace(self.spec, goal={self.objective: goal[self.objective]})

    def loss(self, trial: TrialRecord) -> float:
        return self.narrowed.losses(trial.value)[0]

    @cached_property
    def results(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.has_result]

    @cached_property
    def contenders(self) -> list[TrialRecord]:
        return self.spec.contenders(self.trials)

    @cached_property
    def best(self) -> TrialRecord | None:
        return min(self.contenders, key=self.loss, default=None)

    def group(self, trial: TrialRecord) -> str:
        """Its entry in a legend."""
        is_allowed = self.spec.allows(trial, so_far=not trial.is_complete)
        return trial.state.value if is_allowed or not trial.has_result else OUTSIDE

    @cached_property
    def shares(self) -> dict[str, float]:
        return importances(self.narrowed, self.trials)

    @cached_property
    def landscape(self) -> Landscape:
        return Landscape(self.narrowed, self.trials)

    def chosen(self, most: int) -> Sequence[str]:
        """The parameters that were asked for, or else the most important, in the order of the space."""
        if self.params or len(self.spec.space) <= most:
            return self.params or list(self.spec.space)
        important = list(self.shares or self.spec.space)[:most]
        return [name for name in self.spec.space if name in important]
