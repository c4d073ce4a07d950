"""Models beside that of the loss: of each constrained metric, and of a trial's seconds."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy.special import log_ndtr

from ...records import StudySpec, TrialRecord
from ..history import History
from .surrogate import Surrogate

_FEWEST = 3
_COST_POWER = 0.5  # At 1, a search would dwell on cheap trials that gain next to nothing.


class SideModels:
    def __init__(self, spec: StudySpec, trials: Sequence[TrialRecord], history: History, rng: Generator) -> None:
        def model_of(values: Sequence[float]) -> Surrogate | None:
            rows = np.isfinite(known := np.array(values, float)) & history.scored & history.is_near
            has_spread = rows.sum() >= _FEWEST and np.ptp(known[rows]) > 0
            return Surrogate(spec.space, history.points[rows], known[rows], rng) if has_spread else None

        self._limits: list[tuple[Surrogate, float]] = []  # Each is an upper one, in its model's scores.
        for name, (low, high) in spec.constraints.items():
            values = np.array([spec.measures(trial).get(name, np.nan) for trial in trials], float)
            for sign, bound in (-1, low), (1, high):
                if bound is not None and (model := model_of((sign * values).tolist())):
                    self._limits.append((model, _as_score(sign * bound, *model.scale)))
        self._seconds = model_of(_seconds_of_whole_runs(trials)) if spec.counts_seconds else None

    def log_chance(self, points: np.ndarray) -> np.ndarray:
        """Of meeting all constraints."""
        total = np.zeros(len(points))
        for model, limit in self._limits:
            mean, deviation = model.predict(points)
            total += log_ndtr((limit - mean) / np.sqrt(deviation**2 + model.noise))
        return total

    def log_cost(self, points: np.ndarray) -> np.ndarray | float:
        if not self._seconds:
            return 0.0
        seconds, scores = self._seconds.scale
        return _COST_POWER * np.interp(self._seconds.predict(points)[0], scores, np.log(seconds))


def _as_score(bound: float, values: np.ndarray, scores: np.ndarray) -> float:
    """Beyond the values that were seen, the warp goes on as a line."""
    beyond = bound - np.clip(bound, values[0], values[-1])
    return float(np.interp(bound, values, scores) + np.clip(beyond * np.ptp(scores) / np.ptp(values), -1e6, 1e6))


def _seconds_of_whole_runs(trials: Sequence[TrialRecord]) -> list[float]:
    usual = np.median([len(each.curve) for each in trials if each.is_complete] or [1])
    lengths = (len(each.curve) if each.is_complete else max(usual, len(each.curve)) for each in trials)
    return [max(each.seconds, 1e-6) * max(length, 1) / max(each.reports, 1) for each, length in zip(trials, lengths)]
