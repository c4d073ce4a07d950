"""Policies that ignore the results: random, quasi-random and grid search."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from ..records import StudySpec, TrialRecord
from ..space import Params
from .history import History, Untried
from .policy import Policy

_LATEST = 64  # A Float repeats only if two workers have drawn the same numbers.


class RandomSearch(Policy):
    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        return _new(spec, trials, rng.random((count, len(spec.space))), rng)


class QuasiRandomSearch(Policy):
    """A scrambled Sobol sequence, which covers the space more evenly than chance does."""

    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        return _new(spec, trials, _sobol(spec, sum(trial.first_attempt is None for trial in trials), count), rng)


@dataclass(frozen=True)
class GridSearch(Policy):
    """Every combination once. A Float takes `resolution` evenly spaced values, its bounds among them."""

    resolution: int | None = None

    def __post_init__(self) -> None:
        if self.resolution is not None and self.resolution < 2:
            raise ValueError(f"A grid's resolution must be at least 2, not {self.resolution}.")

    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        continuous = [name for name, parameter in spec.space.items() if parameter.count is None]
        if continuous and self.resolution is None:
            raise ValueError(
                f"A grid cannot list every value of the Float {continuous[0]!r}. "
                "Make it a Discrete, or pass policy=GridSearch(resolution=5)."
            )
        untried = Untried(spec.space, History(spec, trials))
        return list(itertools.islice(untried.rest(self.resolution or 2), count))


def _new(spec: StudySpec, trials: Sequence[TrialRecord], points: np.ndarray, rng: Generator) -> list[Params]:
    """The history is read only to get round a repeat, since that costs more with each trial."""
    wished = [spec.space.from_unit(point.tolist()) for point in points]
    is_endless = any(each.count is None and not each.conditions for each in spec.space.values())
    known = (trial.params for trial in (trials[-_LATEST:] if is_endless else trials))
    if len(wished) == 1 and wished[0] not in known:
        return wished
    untried = Untried(spec.space, History(spec, trials))
    return [untried.first([point], rng) for point in points]


def _sobol(spec: StudySpec, start: int, count: int) -> np.ndarray:
    """Points of the study's one sequence."""
    from scipy.stats import qmc  # It takes longer to import than the rest of the tuner.

    engine = qmc.Sobol(len(spec.space), seed=np.random.default_rng(abs(spec.seed)))
    return engine.random_base2((start + count).bit_length())[start : start + count]
