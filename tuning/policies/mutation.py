"""Policies that vary good trials: simulated annealing and regularized evolution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from ..parameters import is_ordered
from ..records import StudySpec, TrialRecord
from ..space import Params, Space
from .history import History, Untried
from .policy import Policy

_ATTEMPTS = 20  # At a variation that no trial has had. Each reaches farther than the last.


@dataclass(frozen=True)
class Annealing(Policy):
    """Steps away from a good trial. As it cools, the steps shrink and the start is more surely the best trial."""

    cooling: float = 10  # The temperature halves after this many results, and then falls as their inverse.

    def __post_init__(self) -> None:
        if not self.cooling > 0:
            raise ValueError(f"cooling must be above 0, not {self.cooling}.")

    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        history = History(spec, trials)
        untried = Untried(spec.space, history)
        return [untried.first(self._steps(spec.space, history, rng), rng) for _ in range(count)]

    def _steps(self, space: Space, history: History, rng: Generator) -> Iterator[np.ndarray]:
        points, losses = history.ranked_results(rng)
        if len(points) < 3:
            return
        temperature = self.cooling / (self.cooling + len(points))
        order = np.argsort(losses)
        start = points[order[min(int(rng.exponential(2 * temperature)), len(order) - 1)]]
        yield from _variations(space, start, 0.4 * temperature * rng.lognormal(0, 0.5), rng)


@dataclass(frozen=True)
class Evolution(Policy):
    """Crosses and mutates the winners of two tournaments among the latest `population` results and the best one."""

    population: int = 20
    tournament: int = 5

    def __post_init__(self) -> None:
        if not 1 <= self.tournament <= self.population:
            raise ValueError(f"tournament must be from 1 to the population, {self.population}, not {self.tournament}.")

    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        history = History(spec, trials)
        untried = Untried(spec.space, history)
        return [untried.first(self._children(spec.space, history, rng), rng) for _ in range(count)]

    def _children(self, space: Space, history: History, rng: Generator) -> Iterator[np.ndarray]:
        points, losses = history.ranked_results(rng)
        if len(points) < self.population / 2:
            return
        alive = np.append(np.arange(len(points))[-self.population :], losses.argmin())
        first, second = (points[min(rng.choice(alive, self.tournament), key=losses.__getitem__)] for _ in range(2))
        child = np.where(rng.random(len(space)) < 0.5, first, second)
        yield from _variations(space, child, 0.1 * rng.lognormal(0, 0.8), rng)


def _variations(space: Space, start: np.ndarray, step: float, rng: Generator) -> Iterator[np.ndarray]:
    size = len(space)
    ordered = np.array([is_ordered(parameter) for parameter in space.values()])
    least = np.array([1 / (parameter.count or np.inf) for parameter in space.values()])
    start = np.where(np.isnan(start), rng.random(size), start.clip(0, 1))
    for attempt in range(_ATTEMPTS):
        moved = start + rng.normal(size=size) * np.maximum(step * 1.2**attempt, least)
        reflected = 1 - abs(1 - abs(moved))  # Clipping would pile trials up on the bounds.
        changed = (rng.random(size) < 1.5 / size) | (np.arange(size) == rng.integers(size))
        yield np.where(changed, np.where(ordered, reflected, rng.random(size)), start)
