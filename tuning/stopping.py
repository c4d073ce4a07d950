"""Rules that end hopeless trials early. Like policies, they are functions of the trials."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .freeze_thaw import FreezeThaw
from .records import State, StudySpec, TrialRecord

__all__ = ["CurveRule", "FreezeThaw", "Hyperband", "MedianRule", "StoppingRule"]


class StoppingRule(Protocol):
    def stop(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> Collection[int]:
        """The numbers of the running trials that should end now."""


class _Curve:
    """Losses by step, with a column for each objective."""

    def __init__(self, spec: StudySpec, trial: TrialRecord) -> None:
        self.steps = np.array(list(trial.curve))
        self.losses = np.array([spec.losses(value) for value in trial.curve.values()], float)
        self.final = np.array(spec.losses(trial.value), float) if trial.has_result else self.losses[-1]

    def until(self, step: int) -> np.ndarray:
        return self.losses[: np.searchsorted(self.steps, step, "right")]


@dataclass(frozen=True)
class _Rule:
    min_trials: int = 3  # Completed ones to compare with.
    min_reports: int = 1  # By the trial itself.

    def __post_init__(self) -> None:
        if min(self.min_trials, self.min_reports) < 1:
            raise ValueError(f"min_trials and min_reports must be at least 1: {self}.")

    def stop(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> list[int]:
        running = [trial for trial in trials if trial.state == State.RUNNING and len(trial.curve) >= self.min_reports]
        if not running:
            return []
        completed = [
            _Curve(spec, trial)
            for trial in filter(spec.allows, trials)
            if trial.state == State.COMPLETED and trial.curve
        ]
        hopeless = []
        for trial in running:
            own = _Curve(spec, trial)
            peers = [curve for curve in completed if curve.steps[0] <= own.steps[-1]]
            if len(peers) >= self.min_trials and self._is_hopeless(own, peers):
                hopeless.append(trial.number)
        return hopeless

    def _is_hopeless(self, own: _Curve, peers: list[_Curve]) -> bool:
        raise NotImplementedError


@dataclass(frozen=True)
class MedianRule(_Rule):
    """Stops a trial whose best value so far is worse than the median of the completed trials' running averages.

    With several objectives it must be worse in all of them.
    """

    def _is_hopeless(self, own: _Curve, peers: list[_Curve]) -> bool:
        # Where the completed trials end, stopping would save nothing, and bar this trial from being the best.
        if own.steps[-1] == max(curve.steps[-1] for curve in peers):
            return False
        averages = [_mean(curve.until(own.steps[-1])) for curve in peers]
        return bool((own.losses.min(axis=0) > np.median(averages, axis=0)).all())


@dataclass(frozen=True)
class CurveRule(_Rule):
    """Predicts a trial's final value from completed curves, and stops it if it is unlikely to beat the best.

    With several objectives it stops a trial that is unlikely to reach the Pareto front.
    """

    probability: float = 0.03  # Of beating the best, below which a trial stops.
    neighbours: int = 12  # The prediction rests on this many curves, those most like the trial's.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.probability < 1 or min(self.neighbours, self.min_trials) < 2:
            raise ValueError(f"probability must be between 0 and 1, and neighbours and min_trials above 1: {self}.")

    def _is_hopeless(self, own: _Curve, peers: list[_Curve]) -> bool:
        step = own.steps[-1]
        finals = np.array([curve.final for curve in peers])
        if sum(curve.steps[-1] > step for curve in peers) < self.min_trials:
            return False  # Too few say what happens from here on.
        pasts = [curve.until(step) for curve in peers] + [own.losses]
        features = np.array([[past[-1], past.min(axis=0), past[(len(past) - 1) // 2]] for past in pasts])
        hopes = [self._hope(features[:, :, goal], finals[:, goal]) for goal in range(finals.shape[1])]
        return bool((finals < hopes).all(axis=1).any())

    def _hope(self, features: np.ndarray, finals: np.ndarray) -> float:
        """The loss that the last row beats with `probability`, by Bayesian regression of what is still to be gained."""
        from scipy.special import stdtrit

        # On this scale a diverged run is no outlier, and gains in proportion to the distance left look alike.
        best = finals.min()
        scale = np.median(abs(features[:-1, 0] - best)) or np.ptp(finals) or 1.0
        latest, lowest, halfway = np.arcsinh((features.T - best) / scale)
        level = (latest + lowest) / 2  # One bad report says little.
        inputs = np.column_stack([level, halfway - level])
        near = np.argsort(((inputs[:-1] - inputs[-1]) ** 2).sum(axis=1))[: self.neighbours]
        gains = np.arcsinh((finals[near] - best) / scale) - level[near]
        rows, query = inputs[near] - inputs[near].mean(axis=0), inputs[-1] - inputs[near].mean(axis=0)
        covariance = np.linalg.inv(rows.T @ rows + 0.02 * np.eye(2))
        centred = gains - gains.mean()
        weights = covariance @ rows.T @ centred
        noise = max(centred @ (centred - rows @ weights), 0) / (len(near) - 1)
        deviation = np.sqrt(noise * (1 + 1 / len(near) + query @ covariance @ query))
        hope = level[-1] + gains.mean() + query @ weights + deviation * stdtrit(len(near) - 1, self.probability)
        return float(best + scale * np.sinh(np.clip(hope, -50, 50)))


@dataclass(frozen=True)
class Hyperband:
    """Asynchronous (Li et al. 2018, 2020): at each rung, a trial goes on only among the best `1 / reduction` so far.

    Rungs lie at `min_reports` times the powers of `reduction`. A trial's bracket says how many of them it is spared.
    With several objectives it must be behind in all of them.
    """

    reduction: int = 3
    min_reports: int = 1

    def __post_init__(self) -> None:
        if self.reduction < 2 or self.min_reports < 1:
            raise ValueError(f"reduction must be at least 2, and min_reports at least 1: {self}.")

    def stop(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> list[int]:
        length = max((len(each.curve) for each in trials if each.state == State.COMPLETED), default=0)
        rungs = [rung for power in range(64) if (rung := self.min_reports * self.reduction**power) < length]
        running = [each for each in trials if each.state == State.RUNNING and len(each.curve) in rungs]
        at_risk = (each for each in running if rungs.index(len(each.curve)) >= self._bracket(each, len(rungs)))
        return [each.number for each in at_risk if self._is_behind(spec, each, trials)]

    def _bracket(self, trial: TrialRecord, rungs: int) -> int:
        """Each gets about the same number of steps. The golden ratio spreads the trials over them evenly."""
        shares = np.cumsum([self.reduction**left / (left + 1) for left in range(rungs, -1, -1)])
        return int(np.searchsorted(shares / shares[-1], trial.origin * (5**0.5 - 1) / 2 % 1))

    def _is_behind(self, spec: StudySpec, trial: TrialRecord, trials: Sequence[TrialRecord]) -> bool:
        def at_rung(each: TrialRecord) -> np.ndarray:
            losses = _Curve(spec, each).losses[: len(trial.curve)]
            return losses.min(axis=0) if spec.value == "best" else losses[-1]

        peers = [each for each in trials if each.state != State.LOST and len(each.curve) >= len(trial.curve)]
        rivals = np.array([at_rung(each) for each in peers if each.number == trial.number or spec.allows(each, True)])
        return bool(((rivals < at_rung(trial)).sum(axis=0) >= max(len(rivals) // self.reduction, 1)).all())


def _mean(losses: np.ndarray) -> np.ndarray:
    """Exact for equal values, so that rounding never makes a tie look worse."""
    return losses[0] + (losses - losses[0]).mean(axis=0)


_RULES: dict[str, Callable[[], StoppingRule | None]] = {
    "median": MedianRule,
    "curve": CurveRule,
    "hyperband": Hyperband,
    "freeze-thaw": FreezeThaw,
    "none": lambda: None,
}


def make_stopping(stopping: StoppingRule | str | None) -> StoppingRule | None:
    if isinstance(stopping, str):
        if stopping not in _RULES:
            raise ValueError(f"There is no stopping rule {stopping!r}. The known ones are {', '.join(_RULES)}.")
        return _RULES[stopping]()
    if stopping is not None and (isinstance(stopping, type) or not callable(getattr(stopping, "stop", None))):
        raise TypeError(f"stopping must be a name or an instance with a method stop(spec, trials), not {stopping!r}.")
    return stopping
