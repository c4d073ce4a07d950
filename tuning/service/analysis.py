"""What the dashboard shows and does not compute itself."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import Field

from ..importance import importances
from ..mirror import Mirror
from ..records import StudySpec, TrialRecord
from ..storage.store import Message, Store


class Analysis(Message):
    pareto: list[int] = Field(description="The numbers of the trials on the front, best first by the first objective.")
    importances: dict[str, dict[str, float]] = Field(description="For each objective, each parameter's share.")


class Analyst:
    """Thinks again only when a study has new results, however many dashboards are open."""

    def __init__(self, store: Store, name: str) -> None:
        self._mirror, self._turn = Mirror(store, name), threading.Lock()
        self._seen: tuple[StudySpec, int] | None = None

    def analyse(self) -> Analysis:
        with self._turn:
            results = [record for record in self._mirror.refresh() if record.has_result]
            spec = self._mirror.spec
            if self._seen != (spec, len(results)):
                self._analysis = Analysis(
                    pareto=[record.number for record in spec.pareto(results)],
                    importances={name: importances(*_only(name, spec, results)) for name in spec.objectives},
                )
                self._seen = spec, len(results)
            return self._analysis


def _only(objective: str, spec: StudySpec, results: Sequence[TrialRecord]) -> tuple[StudySpec, Sequence[TrialRecord]]:
    if not isinstance(spec.goal, Mapping):
        return spec, results
    narrowed = [replace(each, value=each.value[objective]) for each in results if isinstance(each.value, dict)]
    return replace(spec, goal=spec.goal[objective]), narrowed
