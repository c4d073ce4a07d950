"""Gives the next steps to whichever trial promises most for their cost: a paused one, or a new one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .policies.curves import Curves
from .policies.gp import one_blas_thread
from .policies.history import History
from .records import State, StudySpec, TrialRecord

_OPENING = 4  # Curves before a model is fitted.
_WIDEST_OPENING = 7
_GROWTH = 2  # A trial that is chosen runs until its curve is this much longer.
_FINISHING_SHARE = 0.4  # Of the steps, at most, go to whole runs that only confirm what is expected.
_CANDIDATES = 96
_COST_POWER = 1.5  # Above 1, since first steps say less of the end than the model believes.
_FIRST_FINISH = 60  # Steps of search, after which one trial runs whole and shows how long a run is.
_NEGLIGIBLE = 0.05  # A chance of beating the best.
_LIKELY = 0.7  # A chance of meeting the constraints, from which on trials rank by their loss alone.


class Choices(NamedTuple):
    """What one worker can do next."""

    trials: Mapping[int, int]  # By number, the steps that each would have to run again first.
    may_start: bool = True
    steps_left: float = math.inf
    must_finish: bool = False  # The time is up, and only a likely winner may still run.


class Plan(NamedTuple):
    ranking: list[int | None]  # The first runs next. None is a new trial. It is empty if nothing is worth running.
    reports: float = 1  # Until the first has so many, it is not asked about again.


@dataclass(frozen=True)
class FreezeThaw:
    """After Swersky et al. 2014. Each worker keeps at most `alive` paused generators."""

    alive: int = 8

    def __post_init__(self) -> None:
        if not (isinstance(self.alive, int) and self.alive >= 0):
            raise ValueError(f"alive is a count of generators, not {self.alive!r}.")

    def stop(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> list[int]:
        """For callers of `should_stop`, whose trials cannot pause: those with next to no chance."""
        curves = Curves(spec, trials)
        if len(curves.trials) < _OPENING or not len(curves.whole_lengths):
            return []
        with one_blas_thread():
            outlook = _Outlook(spec, curves)
        is_hopeless = (outlook.chances < _NEGLIGIBLE) & (curves.lengths < curves.ends)
        return [each.number for each, no in zip(curves.trials, is_hopeless) if no and each.state is State.RUNNING]

    def plan(self, spec: StudySpec, trials: Sequence[TrialRecord], choices: Choices) -> Plan:
        curves = Curves(spec, trials)
        rows = {each.number: row for row, each in enumerate(curves.trials) if each.number in choices.trials}
        if not rows:
            return Plan([None] * choices.may_start)
        whole_lengths = set(curves.whole_lengths.tolist())
        costs = {n: choices.trials[n] + curves.ends[row] - curves.lengths[row] for n, row in rows.items()}
        with one_blas_thread():
            outlook = _Outlook(spec, curves)
            gains = outlook.promises(list(rows.values()), list(costs.values()))
            new = outlook.promise_of_new(len(trials))
        promises: dict[int | None, float] = dict(zip(rows, gains.tolist()))
        has_room = choices.steps_left >= curves.usual_length or not whole_lengths or spec.value == "best"
        if choices.may_start and (has_room or not any(cost <= choices.steps_left for cost in costs.values())):
            promises[None] = math.inf if len(curves.trials) < _first_curves(spec, trials, choices) else new
        ranking = sorted(promises, key=lambda each: -promises[each])

        def first(number: int, reports: float) -> Plan:
            return Plan([number, *(each for each in ranking if each != number)], reports)

        for number, row in rows.items():
            if not choices.trials[number] and curves.lengths[row] in whole_lengths and costs[number] <= 0:
                return first(number, curves.lengths[row] + 1)  # It has nothing left to do but to end.
        reachable = [n for n in rows if costs[n] <= choices.steps_left or not whole_lengths] or list(rows)
        leader = min(reachable, key=lambda n: outlook.places[rows[n]])
        if _is_time_to_finish(spec, trials, curves, choices, costs[leader], outlook.chances[rows[leader]]):
            return first(leader, math.inf)
        if choices.must_finish:
            return Plan([])
        if None not in promises:  # Then hopeless trials would be run for lack of others.
            ranking = [n for n in ranking if n in reachable and outlook.chances[rows[n]] >= _NEGLIGIBLE]
        if not ranking or ranking[0] is None:
            return Plan(ranking)
        length, end = curves.lengths[rows[ranking[0]]], curves.ends[rows[ranking[0]]]
        if not whole_lengths:  # It might reach its end unnoticed, and then another would be run whole too.
            end = min(end, length + math.ceil(_steps_before_first_finish(trials, choices)) - 1)
        return Plan(ranking, min(math.ceil(length * _GROWTH), end + 1))


def _first_curves(spec: StudySpec, trials: Sequence[TrialRecord], choices: Choices) -> float:
    """So many start before any goes on. A large budget can afford a wider look."""
    budget = choices.steps_left + sum(each.steps for each in trials) if math.isfinite(choices.steps_left) else 0
    return len(spec.space) + min(max(budget // 50, _OPENING), _WIDEST_OPENING)


def _steps_before_first_finish(trials: Sequence[TrialRecord], choices: Choices) -> float:
    return min(choices.steps_left / 4, _FIRST_FINISH) - sum(each.steps for each in trials)


def _is_time_to_finish(
    spec: StudySpec, trials: Sequence[TrialRecord], curves: Curves, choices: Choices, cost: int, chance: float
) -> bool:
    """The search alone would finish nothing: it learns least from the trial that it is surest of."""
    spent, finished = sum(each.steps for each in trials), len(curves.whole_lengths)
    if not finished:
        return choices.must_finish or not choices.may_start or _steps_before_first_finish(trials, choices) <= 0
    if not any(each.is_complete and spec.allows(each) for each in trials):
        return chance > _NEGLIGIBLE
    if choices.must_finish:
        return chance > 0.5
    is_last_call = cost <= choices.steps_left < cost + max(curves.usual_length / 4, 2)
    is_due = (finished + 1) * curves.usual_length <= _FINISHING_SHARE * (spent + cost)
    return chance > (_NEGLIGIBLE if is_last_call else 0.3) and (is_last_call or is_due)


def _constraints_model(spec: StudySpec, curves: Curves) -> Callable[[np.ndarray], np.ndarray]:
    """For points, the log of the chance that a whole run meets them."""
    if not spec.constraints:
        return lambda points: np.zeros(len(points))
    from .policies.gp.sides import SideModels

    spec, rng = replace(spec, counts_seconds=False), np.random.default_rng(spec.seed)
    return SideModels(spec, curves.trials, History(spec, curves.trials), rng).log_chance


class _Outlook:
    """Where each curve will end, in the model's scores."""

    def __init__(self, spec: StudySpec, curves: Curves) -> None:
        from scipy.special import ndtr

        self._spec, self._curves, self._model = spec, curves, curves.model()
        self._rows = np.arange(len(curves.trials))
        self.means = self._model.finals(curves.points, self._rows)
        self._log_chance = _constraints_model(spec, curves)
        self._log_allowed = self._log_chance(curves.points)
        for row in np.flatnonzero(curves.is_whole) if spec.constraints else ():
            self._log_allowed[row] = 0 if spec.allows(curves.trials[row]) else -math.inf
        allowed = np.exp(self._log_allowed)
        self._order = np.lexsort([self.means, -np.minimum(allowed, _LIKELY)])
        self.places = np.argsort(self._order)
        self.chances = allowed  # For open trials: of meeting the constraints, and beating the best that has.
        if done := [row for row in self._order if curves.is_whole[row] and allowed[row]][:1]:
            rows = self._rows[[each.state in (State.RUNNING, State.PAUSED) for each in curves.trials]]
            _, doubts = self._model.against(curves.points[rows], rows, (curves.points[done], np.array(done)))
            self.chances[rows] *= ndtr((self.means[done] - self.means[rows]) / doubts)
        paces = np.array([each.seconds / max(each.reports, 1) for each in curves.trials]) + 1e-6
        self._paces = paces / np.median(paces) if spec.counts_seconds else np.ones(len(paces))

    def promises(self, rows: list[int], costs: list[int]) -> np.ndarray:
        """The log of each one's expected improvement, for each step that it would take to finish."""
        gains = self._log_gains(self._curves.points[rows], np.array(rows))
        gains += self._log_allowed[rows]
        return gains - _COST_POWER * np.log(np.maximum(costs, 1) * self._paces[rows])

    def promise_of_new(self, seed: int) -> float:
        """Of the best among points near the leading trials. The policy then chooses the real one.

        It uses the model up: ask for the others' promises first.
        """
        from .policies.gp.acquisition import Lattice, mutants

        rng, lattice = np.random.default_rng([self._spec.seed, seed]), Lattice(self._spec.space)
        leading = lattice.within(self._curves.points[self._order[:5]], rng)
        points, owners = lattice(mutants(leading, _CANDIDATES, lattice, rng).clip(0, 1)), np.full(_CANDIDATES, -1)
        self._model.expect_ends()
        gains = self._log_gains(points, owners) + self._log_chance(points)
        return float(gains.max() - _COST_POWER * math.log(self._curves.usual_length))

    def _log_gains(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """Over the leader. The leader's own is its chance of falling behind the next."""
        from .policies.gp.acquisition import log_expected_improvement

        rivals = np.where(owners == self._order[0], self._order[:2][-1], self._order[0])
        means, doubts = self._model.against(points, owners, (self._curves.points[rivals], rivals))
        leads = self.means[rivals] - np.where(owners < 0, means, self.means[owners])
        return log_expected_improvement(np.minimum(leads, 0) - np.maximum(leads, 0) * (owners >= 0), doubts)
