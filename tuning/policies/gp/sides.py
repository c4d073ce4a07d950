"""Models beside that of the loss: of each constrained metric, and of a trial's seconds."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy.special import log_ndtr

from ...parameters import Float
from ...records import StudySpec, TrialRecord
from ...space import Space
from ..history import History
from .surrogate import Surrogate

_FEWEST = 3
_COST_POWER = 0.5  # At 1, a search would dwell on cheap trials that gain next to nothing.
_REACH = 0.3  # Of a trial that broke a constraint, until there are enough for a model.


class SideModels:
    """A metric may change with training. Where trials were cut short, its model also takes how far each has come."""

    def __init__(self, spec: StudySpec, trials: Sequence[TrialRecord], history: History, rng: Generator) -> None:
        def model_of(space: Space, points: np.ndarray, values: np.ndarray) -> Surrogate | None:
            rows = np.isfinite(values) & history.scored & history.is_near
            has_spread = rows.sum() >= _FEWEST and np.ptp(values[rows]) > 0
            return Surrogate(space, points[rows], values[rows], rng) if has_spread else None

        self._limits: list[tuple[Surrogate, float]] = []  # Each is an upper one, in its model's scores.
        self._broken: list[np.ndarray] = []
        progress = _progress(trials if spec.constraints else ())
        space, points = spec.space, history.points
        self._has_progress = bool(spec.constraints) and bool((progress[history.scored] < 1).any())
        if self._has_progress:
            space, points = Space({**space, "": Float(0, 1)}), np.column_stack([points, progress])
        for name, (low, high) in spec.constraints.items():
            values = np.array([spec.measures(trial).get(name, np.nan) for trial in trials], float)
            for sign, bound in (-1, low), (1, high):
                if bound is not None and (model := model_of(space, points, sign * values)):
                    self._limits.append((model, _as_score(sign * bound, *model.scale)))
                elif bound is not None:
                    self._broken.extend(history.points[(sign * values > sign * bound) & (progress == 1)])
        self._seconds = None
        if spec.counts_seconds:
            self._seconds = model_of(spec.space, history.points, np.array(_seconds_of_whole_runs(trials)))

    def log_chance(self, points: np.ndarray) -> np.ndarray:
        """Of meeting all constraints at the end of a run."""
        total = np.zeros(len(points))
        ends = np.column_stack([points, np.ones(len(points))]) if self._has_progress else points
        for model, limit in self._limits:
            mean, deviation = model.predict(ends)
            total += log_ndtr((limit - mean) / np.sqrt(deviation**2 + model.noise))
        for point in self._broken[-_FEWEST:]:
            total += np.log1p(-0.99 * np.exp(-np.nansum((points - point) ** 2, axis=1) / _REACH**2))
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


def _progress(trials: Sequence[TrialRecord]) -> np.ndarray:
    """From 0 at the first report to 1 at the end, by the logarithm of the step."""
    lengths = np.array([max(len(each.curve), 1) for each in trials])
    is_whole = np.array([each.is_complete for each in trials], bool)
    end = np.median(lengths[is_whole]) if is_whole.any() else 3 * lengths.max(initial=1)
    return np.where(is_whole, 1, (np.log(lengths) / np.log(max(end, 2))).clip(0, 1))


def _seconds_of_whole_runs(trials: Sequence[TrialRecord]) -> list[float]:
    usual = np.median([len(each.curve) for each in trials if each.is_complete] or [1])
    lengths = (len(each.curve) if each.is_complete else max(usual, len(each.curve)) for each in trials)
    return [max(each.seconds, 1e-6) * max(length, 1) / max(each.reports, 1) for each, length in zip(trials, lengths)]
