"""Reports the numbers that a training framework has logged. Its callbacks differ only in when they call this."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .annotations import as_number, is_number
from .records import StudySpec
from .trial import Trial
from .workers.running import current_trial, report

_MAX_METRICS = 500  # A trial holds a limited number, and a score for each class can go beyond that.


@dataclass(frozen=True)
class Monitor:
    """Which of the logged numbers are a trial's value."""

    names: str | Mapping[str, str] | None  # By objective, if there are several. With None, the objectives' own names.
    default: str  # For an objective that has no name.
    prefix: str = ""  # That a name may leave out.

    def __post_init__(self) -> None:
        if not isinstance(self.names, str | Mapping | None):
            raise TypeError(f"`monitor` is a metric's name, or a dictionary of those by objective, not {self.names!r}.")

    def report(self, logged: Mapping[str, float], step: int, is_first_rank: bool = True) -> None:
        """`step` counts from the start of training, and says where a trial that has loaded a checkpoint goes on."""
        if (trial := current_trial()) is None:
            self._note_for_a_direct_call(logged)
        elif not is_first_rank:
            report(None)  # All ranks report equally often, but only the first needs to have logged anything.
        else:
            spec = trial.study.spec
            sources = {objective: self._find(name, logged) for objective, name in self._by_objective(spec).items()}
            others = [name for name in logged if name not in sources.values() or name in spec.constraints]
            others.sort(key=lambda name: name not in spec.constraints)
            metrics = {name: logged[name] for name in others[:_MAX_METRICS]}
            values = {objective: logged[name] for objective, name in sources.items()}
            # As keywords, a metric named "step" would clash. Later reports go on counting, also through a second fit.
            report(metrics | values, None if trial.record.reports else step)

    def _by_objective(self, spec: StudySpec) -> dict[str, str]:
        if self.names is None:
            return {"value": self.default} if isinstance(spec.goal, str) else {each: each for each in spec.objectives}
        names = {spec.objectives[0]: self.names} if isinstance(self.names, str) else dict(self.names)
        if names.keys() != set(spec.objectives):
            example = dict.fromkeys(spec.objectives, self.default)
            raise ValueError(f"ReportCallback needs a metric for each objective, as in monitor={example}.")
        return names

    def _find(self, name: str, logged: Mapping[str, float]) -> str:
        if found := self._spelling(name, logged):
            return found
        available = ", ".join(map(repr, sorted(logged))) or "none"
        raise ValueError(f"ReportCallback monitors {name!r}, which has not been logged. The metrics are: {available}.")

    def _spelling(self, name: str, logged: Mapping[str, float]) -> str | None:
        return next((each for each in (self.prefix + name, name) if each in logged), None)

    def _note_for_a_direct_call(self, logged: Mapping[str, float]) -> None:
        """A tuned function that is called without a study returns its last report."""
        if isinstance(self.names, Mapping):
            found = {objective: self._spelling(name, logged) for objective, name in self.names.items()}
            report({objective: logged[name] for objective, name in found.items() if name})
        elif name := self._spelling(self.names or self.default, logged):
            report(logged[name])


def numbers_among(logged: Mapping[str, Any]) -> dict[str, float]:
    named = {name: each for name, each in logged.items() if isinstance(name, str) and name and name.isprintable()}
    return {name: as_number(each, name) for name, each in named.items() if is_number(each)}


def is_shared_by_ranks(trial: Trial) -> bool:
    """Ranks that have each called `optimize` claim their trials under one handle."""
    return trial.record.worker is not None
