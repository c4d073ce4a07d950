"""A study's trials as arrays in the unit cube, and the choice of points that no trial has had."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator

from ..parameters import Choice, Int, Parameter
from ..records import State, StudySpec, TrialRecord, positions
from ..space import Params, Space
from .curves import Curves
from .failures import telling_failures

Prior = tuple[StudySpec, Sequence[TrialRecord]]
_RANDOM_DRAWS = 64  # Before a finite space is searched in order for a point that is left.


class History:
    """A row for each trial. A position is NaN where the trial lacks the parameter, and may lie outside [0, 1]."""

    def __init__(self, spec: StudySpec, trials: Sequence[TrialRecord], space: Space | None = None) -> None:
        space = space or spec.space
        self.points = positions(space, trials)
        blank = [np.nan] * len(spec.objectives)
        losses = [spec.losses(trial.value) if trial.has_result else blank for trial in trials]
        self.losses = np.array(losses, float).reshape(-1, len(blank))
        self.scored = np.isfinite(self.losses).all(axis=1)
        self.running = np.array([trial.state == State.RUNNING for trial in trials], bool)
        self.barren = np.array([trial.state == State.INFEASIBLE for trial in trials], bool)
        self.barren[list(telling_failures(trials))] = True
        self.in_outage = np.array([trial.in_outage for trial in trials], bool)
        # A trial from far outside today's ranges says little about them, and would swamp a polynomial.
        self.is_near = ~(abs(self.points - 0.5) > 3).any(axis=1)
        self.is_allowed = np.array([spec.allows(trial, so_far=not trial.is_complete) for trial in trials], bool)

    def results(self, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """The points to learn from, and one loss for each."""
        rows = self.scored & self.is_near
        return self.points[rows], scalarize(self.losses[rows], rng)

    def ranked_results(self, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """For a policy that models no constraints: a trial outside them is worse than all within."""
        (points, losses), is_allowed = self.results(rng), self.is_allowed[self.scored & self.is_near]
        return points, losses if is_allowed.all() else ranks(losses) + ~is_allowed

    def predict_finals(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> None:
        """A trial that was cut short counts with the value at which its curve is expected to end."""
        rows = {trial.number: row for row, trial in enumerate(trials) if trial.has_result and not trial.is_complete}
        for objective in range(len(spec.objectives)) if rows else ():
            curves = Curves(spec, trials, objective)
            short = [at for at, each in enumerate(curves.trials) if each.number in rows]
            if short and len(set(curves.lengths.tolist())) > 1:
                means = (model := curves.model()).finals(curves.points[short], np.array(short))
                self.losses[[rows[curves.trials[at].number] for at in short], objective] = model.loss(means)


class Untried:
    """Hands out each point of a space once, for as long as there are any. One that an outage spoilt comes twice."""

    def __init__(self, space: Space, history: History) -> None:
        self._space = space
        self._taken = {point.tobytes() for point in history.points}
        self._spoilt: set[bytes] = set()
        if history.in_outage.any():
            tries = Counter(point.tobytes() for point in history.points)
            self._spoilt = {key for point in history.points[history.in_outage] if tries[key := point.tobytes()] == 1}
            # Until a trial has succeeded since, the fault may be theirs after all, and new points go first.
            excused = self._spoilt - {point.tobytes() for point in history.points[history.barren]}
            self._taken -= excused
            self._spoilt -= excused

    def claim(self, params: Params) -> bool:
        key = np.array(self._space.to_unit(params), float).tobytes()
        is_new = key not in self._taken
        self._taken.add(key)
        return is_new

    def first(self, wishes: Iterable[Any], rng: Generator) -> Params:
        """The first new one of these positions; else any new point; else the first wish again."""
        space = self._space
        draws = (rng.random(len(space)) for _ in range(_RANDOM_DRAWS))
        wished = (space.from_unit(np.clip(point, 0, 1).tolist()) for point in itertools.chain(wishes, draws))
        favourite = next(wished)
        new = filter(self.claim, itertools.chain([favourite], wished))
        return next(itertools.chain(new, self.rest(resolution=2)), favourite)

    def rest(self, resolution: int) -> Iterator[Params]:
        """The points of a grid that are left, in order."""
        yield from filter(self.claim, all_points(self._space, resolution))
        if self._spoilt:
            self._taken -= self._spoilt
            self._spoilt = set()
            yield from self.rest(resolution)


def all_points(space: Space, resolution: int) -> Iterator[Params]:
    """Lazily, with `resolution` values of each continuous parameter. The last parameter changes fastest."""
    names = list(space)
    stack: list[Iterator[Params]] = [iter([{}])]
    while stack:
        params = next(stack[-1], None)
        if params is None:
            stack.pop()
        elif len(stack) > len(names):
            yield params
        else:
            stack.append(_extensions(space, names[len(stack) - 1], params, resolution))


def _extensions(space: Space, name: str, params: Mapping[str, Any], resolution: int) -> Iterator[Params]:
    if not space.is_active(name, params):
        return iter([dict(params)])
    return ({**params, name: value} for value in _values(space[name], resolution))


def _values(parameter: Parameter, resolution: int) -> Iterable[Any]:
    if isinstance(parameter, Choice):
        return parameter.values
    if isinstance(parameter, Int):
        return range(int(parameter.low), int(parameter.high) + 1, int(parameter.step or 1))
    if count := parameter.count:
        return (parameter.from_unit((index + 0.5) / count) for index in range(count))
    return map(parameter.from_unit, np.linspace(0, 1, resolution).tolist())


def ranks(values: np.ndarray) -> np.ndarray:
    """In (0, 1), and equal for equal values."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")) / (2 * len(values))


def scalarize(losses: np.ndarray, rng: Generator) -> np.ndarray:
    """One loss for each row. Of several objectives it is a Chebyshev mix, at random so as to cover the front."""
    if losses.shape[1] == 1 or not len(losses):
        return losses[:, 0]
    mixed = np.column_stack([ranks(column) for column in losses.T]) * rng.dirichlet(np.ones(losses.shape[1]))
    return mixed.max(axis=1) + 0.05 * mixed.sum(axis=1)
