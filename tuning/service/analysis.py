"""What the dashboard shows and does not compute itself."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from ..importance import importances
from ..mirror import Mirror
from ..records import StudySpec, TrialRecord
from ..storage.store import Message, Store

_NO_TRIALS = 2**63 - 1  # A revision after which nothing has changed.


class Analysis(Message):
    uid: str = Field(description="The study's.")
    pareto: list[int] = Field(description="The numbers of the trials on the front, best first by the first objective.")
    importances: dict[str, dict[str, float]] = Field(description="For each objective, each parameter's share.")


class Analyst:
    """Thinks again only when a study has new results, however many dashboards are open."""

    def __init__(self, store: Store, name: str) -> None:
        self._mirror, self._turn = Mirror(store, name), threading.Lock()
        self._seen: tuple[StudySpec, list[Any]] | None = None
        self._revision = -1

    def analyse(self) -> Analysis:
        with self._turn:
            self._start_over_if_replaced()
            results = [record for record in self._mirror.refresh() if record.has_result]
            spec = self._mirror.spec
            scores = [(each.state, each.value, each.metrics) for each in results]
            if self._seen != (spec, scores):
                self._analysis = Analysis(
                    uid=self._mirror.uid,
                    pareto=[record.number for record in spec.pareto(results)],
                    importances={name: importances(*_only(name, spec, results)) for name in spec.objectives},
                )
                self._seen = spec, scores
            return self._analysis

    def _start_over_if_replaced(self) -> None:
        """A database can be made anew, or restored from a backup, under a running service."""
        store, name = self._mirror.store, self._mirror.name
        latest = store.changes(name, _NO_TRIALS)
        if latest.uid != self._mirror.uid or latest.revision < self._revision:
            self._mirror, self._seen = Mirror(store, name), None
        self._revision = latest.revision


def _only(objective: str, spec: StudySpec, results: Sequence[TrialRecord]) -> tuple[StudySpec, Sequence[TrialRecord]]:
    if not isinstance(spec.goal, Mapping):
        return spec, results

    def narrowed(trial: Any) -> TrialRecord:
        curve = {step: each[objective] for step, each in trial.curve.items()}
        return replace(trial, value=trial.value[objective], curve=curve)

    return replace(spec, goal=spec.goal[objective]), list(map(narrowed, results))
