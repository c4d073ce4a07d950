"""The default policy: expected improvement under a Gaussian process, within a trust region."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy.special import log_ndtr

from ...records import State, StudySpec, TrialRecord
from ...space import Params, Space
from ..curves import Curves
from ..history import History, Prior, Untried
from .acquisition import Lattice, log_expected_improvement, search
from .curves import NewTrials
from .feasibility import Feasibility
from .sides import SideModels
from .surrogate import Surrogate

_OPENING = 4  # Results before a model is fitted.
_COARSE = 0.05  # A parameter with values this far apart has no trust region.
_LATEST_BARREN = 128
_LIKELY = -0.7  # The log of an even chance.
_CHEAP_OPENING, _WIDE_OPENING = 2, 5  # Beyond one for each parameter. It is wide while no trial has had a second step.


def suggest(
    spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator, priors: Sequence[Prior]
) -> list[Params]:
    history = History(spec, trials)
    short = sum(each.has_result and not each.is_complete and bool(each.curve) for each in trials)
    # Where most trials are cut short, a bad one costs little, and the search ranges over the whole space.
    is_cheap = 2 * short > history.scored.sum() and len(spec.objectives) == 1 and not priors
    cheap_opening = _WIDE_OPENING if all(len(each.curve) <= 1 for each in trials) else _CHEAP_OPENING
    if not is_cheap:
        history.predict_finals(spec, trials)
    untried, lattice = Untried(spec.space, history), Lattice(spec.space)
    pending = list(history.points[history.running])
    sides = SideModels(spec, trials, history, rng)
    if spec.constraints and short:
        is_open = np.array([not each.is_complete for each in trials], bool)
        history.is_allowed[is_open] = sides.log_chance(history.points[is_open]) > _LIKELY
    suggestions: list[Params] = []
    for _ in range(count):
        if not suggestions or len(spec.objectives) > 1:  # Each takes its own mix of the objectives.
            below, leads = _stack(spec, priors, lattice, rng)
            points, losses = history.results(rng)
            is_opening = len(points) < _OPENING or losses.min() == losses.max()
            is_opening |= is_cheap and len(points) < cheap_opening + len(spec.space)
            bandit = None
            if not is_opening and is_cheap:
                curves = Curves(spec, trials)
                model = NewTrials(curves.model(), points, _boldness(curves))
                bandit = _Bandit(spec.space, lattice, history, model, 1.0, sides, rng)
            elif not is_opening:
                allowed = np.where(history.is_allowed[history.scored & history.is_near], losses, np.inf)
                radius = _trust_radius(allowed, 0.08 if below else 0.2)  # A prior's best point is likely to be close.
                surrogate = Surrogate(spec.space, points, losses, rng, below)
                bandit = _Bandit(spec.space, lattice, history, surrogate, radius, sides, rng)
        if bandit:
            wishes = list(bandit.wishes(pending, rng))
        elif is_cheap:
            wishes = _spread(lattice, np.vstack([history.points, *pending])[-512:], rng)
        else:
            wishes = _opening(lattice, history, pending, leads, rng)
        suggestions.append(untried.first(wishes, rng))
        pending.append(np.array(spec.space.to_unit(suggestions[-1]), float))
    return suggestions


def _boldness(curves: Curves) -> float:
    """A doubt is worth more than where all run to their end, and most where a trial can pause early in a long run."""
    can_pause = any(each.state is State.PAUSED for each in curves.trials)
    return float(np.clip(np.sqrt(curves.usual_length / 3) * can_pause, 1.2, 3))


def _stack(
    spec: StudySpec, priors: Sequence[Prior], lattice: Lattice, rng: Generator
) -> tuple[Surrogate | None, list[np.ndarray]]:
    """The model of the earlier studies, and the best points of the latest ones."""
    below = None
    leads = []
    for prior_spec, prior_trials in priors:
        points, losses = History(prior_spec, prior_trials, spec.space).results(rng)
        if len(points) > 1 and losses.min() < losses.max():
            below = Surrogate(spec.space, points, losses, rng, below)
            reachable = lattice.within(below.points, rng)
            leads.append(reachable[below.predict(lattice(reachable))[0].argmin()])
    return below, leads[::-1][: _OPENING - 1]


def _opening(
    lattice: Lattice, history: History, pending: list[np.ndarray], leads: list[np.ndarray], rng: Generator
) -> list[np.ndarray]:
    """The priors' best points, the centre, and then points around the best of those, ever farther out."""
    size = len(lattice.spacing)
    centre = np.where(lattice.ordered, 0.5, rng.random(size))
    tried = np.vstack([history.points[history.scored | history.barren], *pending])[-512:]
    if len(tried) <= len(leads):
        return [*leads[len(tried) :], centre]
    radius = 0.25 * max(len(tried) / _OPENING, 1) if history.scored.any() or not history.barren.any() else 1
    points, losses = history.results(rng)
    if leads and 0 < len(points) < _OPENING:
        centre, radius = lattice.within(points[[losses.argmin()]], rng)[0], radius * 0.25
    candidates = rng.uniform(*_region(lattice, centre, radius), (16, size))
    for column in np.flatnonzero((lattice.spacing >= _COARSE) & ~lattice.is_uneven):
        candidates[:, column] = _least_visited(tried[:, column], lattice.spacing[column], len(candidates), rng)
    clearance = _distances(candidates, tried)
    if history.barren.any() and len(points):
        clearance -= 10 * (_distances(candidates, history.points[history.barren]) < _distances(candidates, points))
    return list(candidates[np.argsort(-clearance)])


def _spread(lattice: Lattice, tried: np.ndarray, rng: Generator) -> list[np.ndarray]:
    """Points that add least to the wrap-around discrepancy, which also balances each pair of parameters.

    Sobol's first points tie some pairs together, and a bad learning rate would be blamed on the schedule beside it.
    """
    candidates = rng.random((64, len(lattice.spacing)))
    apart = abs(np.nan_to_num(lattice(candidates), nan=0.5)[:, None] - np.nan_to_num(tried, nan=0.5).clip(0, 1))
    apart = np.where(lattice.ordered, apart, 0.5 * (apart > 0))
    return list(candidates[np.argsort((1 - apart * (1 - apart) / 1.5).prod(axis=2).sum(axis=1))])


def _least_visited(tried: np.ndarray, spacing: float, count: int, rng: Generator) -> np.ndarray:
    """Positions of a coarse parameter, as in a Latin hypercube. Distance alone would choose its far end every time."""
    strata = min(round(1 / spacing), _OPENING)
    visits, _ = np.histogram(tried, strata, (0, 1))
    return (rng.choice(np.flatnonzero(visits == visits.min()), count) + rng.random(count)) / strata


def _distances(candidates: np.ndarray, points: np.ndarray) -> np.ndarray:
    """From each candidate to the nearest point."""
    return np.sqrt([np.nansum((points - candidate).clip(-1, 1) ** 2, axis=1).min() for candidate in candidates])


def _region(lattice: Lattice, centre: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    is_fine = lattice.ordered & (lattice.spacing < _COARSE)
    reach = np.where(is_fine, np.maximum(radius, 2 * lattice.spacing), 1)
    return (centre - reach).clip(0, 1), (centre + reach).clip(0, 1)


def _trust_radius(losses: np.ndarray, radius: float) -> float:
    """Grows with each new best and shrinks without. Once it has collapsed, it opens to the whole space."""
    bests = np.minimum.accumulate(losses)[_OPENING - 1 :]
    for is_better in (bests[1:] < bests[:-1]).tolist():
        radius = min(radius * 1.5, 0.4) if is_better else radius * 0.85
        if radius < 0.03:
            radius = 1.0
    return radius


class _Bandit:
    """The models of one state of a study, and the search for what they favour."""

    def __init__(
        self,
        space: Space,
        lattice: Lattice,
        history: History,
        model: Surrogate | NewTrials,
        radius: float,
        sides: SideModels,
        rng: Generator,
    ) -> None:
        is_allowed = history.is_allowed[history.scored & history.is_near][model.kept]
        self._lattice, self._sides, self._model, self._has_no_allowed = lattice, sides, model, not is_allowed.any()
        self._radius = 1.0 if self._has_no_allowed else radius
        # The best loss may be luck, or out of today's reach, so the model says what there is to beat.
        reachable = lattice.within(self._model.points, rng)
        means, _ = self._model.predict(lattice(reachable))
        means = -sides.log_chance(lattice(reachable)) if self._has_no_allowed else np.where(is_allowed, means, np.inf)
        self._best, self._starts = means.min(), reachable[np.argsort(means)[:5]]
        self._expected = 0
        self._feasibility = None
        if (barren := history.barren & history.is_near).any():
            ended = barren | (history.scored & history.is_near)
            self._feasibility = Feasibility(space, history.points[ended], ~barren[ended], rng)
            # Each recent waste calls for more care, but no more than the feasible trials show to be possible.
            wanted = 0.7 + 0.4 * barren[ended][-10:].sum()
            self._least_margin = min(wanted, self._feasibility.margin(self._model.points).max() - 0.5)
            for point in history.points[barren][-_LATEST_BARREN:]:
                self._model.expect(point)

    def wishes(self, pending: list[np.ndarray], rng: Generator) -> np.ndarray:
        for point in pending[self._expected :]:
            mean = self._model.expect(point := point.clip(0, 1))
            self._best = min(self._best, mean) if self._sides.log_chance(point[None])[0] > _LIKELY else self._best
        self._expected = len(pending)
        radius = self._radius * np.sqrt(1 + len(pending))  # Many trials at once need more room.
        return search(self._score, self._lattice, self._starts, *_region(self._lattice, self._starts[0], radius), rng)

    def _score(self, points: np.ndarray) -> np.ndarray:
        mean, deviation = self._model.predict(points)
        score = self._sides.log_chance(points) - self._sides.log_cost(points)
        score += np.log(deviation) if self._has_no_allowed else log_expected_improvement(self._best - mean, deviation)
        if self._feasibility is None:
            return score
        # The promise beyond an edge is never refuted by a result, so a mere factor for the risk would not do.
        # The arcsinh keeps the order, and tames a tail that would outweigh any penalty.
        margin = self._feasibility.margin(points)
        return np.arcsinh(score + log_ndtr(margin)) - 1000 * np.maximum(self._least_margin - margin, 0)
