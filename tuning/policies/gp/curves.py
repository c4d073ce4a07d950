"""Whole learning curves over the parameters, as one Gaussian process. It predicts where unfinished ones will end.

A curve is a shape that all share, plus a part that is smooth in the parameters, plus a part of its own. The last two
drift slowly with the logarithm of the step, so an early lead tends to last, and the data say how far. Some
parameters, such as weight decay and the schedule, show only late. So each also has an effect of its own that sets in
towards the end, of which first steps can tell nothing.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ...space import Space
from .kernel import Encoder, matern, whiten

_MAX_CURVES, _MAX_FITTED = 96, 100  # The second counts points.
_THINNING = 3  # Of a curve it takes the last point, and each earlier one at a third of the steps.
_POINTS_A_CURVE = 4
# Centre and width of the logs of: the variances of the smooth part, the own part and the noise, the length in time,
# and the factor by which curves lie farther apart at the end than at the start.
_BELIEF = np.array([(-0.3, 1.0), (-2.2, 1.0), (-3.2, 1.0), (0.5, 0.5), (1.2, 0.5)])
_LATE = 0.25  # About the variance of all late effects together.
_ONSET = 0.25  # The warp is nearly straight over this share of the curves, the best.
_LENGTH, _SHARED_LENGTH = 0.2, 1.5  # In space, for one parameter; and in time, for the shape that all share.


Rival = tuple[np.ndarray, np.ndarray]  # Points and owners: one, or one for each that it is compared with.


class _Query(NamedTuple):
    """Of the ends of some curves."""

    columns: np.ndarray
    owners: np.ndarray


class CurveModel:
    """`curves` are losses by report, and `ends` say how many reports each will have. It answers in scores."""

    def __init__(self, space: Space, points: np.ndarray, curves: Sequence[np.ndarray], ends: np.ndarray) -> None:
        kept = _representatives(curves)
        rows = [(n, steps, _level(curves[n], steps)) for n in kept for steps in _checkpoints(len(curves[n]))]
        owners, steps, losses = map(np.array, zip(*rows))
        self._set_warp(losses, np.array([curves[n][-1] for n in kept]))
        self._encoder, self._late_scale = Encoder(space, points[kept]), np.sqrt(_LATE / len(space))
        self._owners, self._columns = owners, self._encoder.columns(points[owners])
        self._times = np.log(steps) / np.log(np.maximum(ends[owners], 2))  # 0 at the first report, 1 at the last.
        scores = self.score(losses)
        self._settings, self._scores = self._fit(scores, len(space)), scores
        self._condition()

    def _condition(self) -> None:
        """The data have few curves and few different times, so the kernels are taken on those."""
        self._curves, self._firsts, self._curve_of = np.unique(self._owners, return_index=True, return_inverse=True)
        times, time_of = np.unique(np.append(self._times, 1), return_inverse=True)
        apart = np.sqrt(3) * np.exp(-self._settings[3]) * abs(times[:, None] - times)
        sizes = _amplitude(self._settings, times)
        by_time = (1 + apart) * np.exp(-apart) * sizes[:, None] * sizes, _shared(times, times)
        soon, shared = (each[:, time_of[:-1]][time_of] for each in by_time)
        self._to_end = soon[-1], shared[-1]
        near = self._nearness(_Query(self._columns[self._firsts], self._curves))[self._curve_of]
        self._late = late = self._late_effects(self._columns, self._times)
        covariance = near * soon[:-1] + shared[:-1] + late @ late.T
        self._whitener = whiten(covariance, self._noise(self._settings, self._times))
        self._weights = (self._whitener @ self._scores) @ self._whitener

    def score(self, losses: np.ndarray) -> np.ndarray:
        logs = np.log(np.maximum(losses / 2 - self._best / 2, 0) + self._onset)
        return (np.minimum(logs, self._ceiling) - self._centre) / self._spread

    def loss(self, scores: np.ndarray) -> np.ndarray:
        return self._best + 2 * (np.exp(scores * self._spread + self._centre) - self._onset)

    def finals(self, points: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """The mean score at the end. An owner is a curve's position, or -1 for a new trial."""
        return self._covariance(self._query(points, owners)) @ self._weights

    def against(self, points: np.ndarray, owners: np.ndarray, rival: Rival) -> tuple[np.ndarray, np.ndarray]:
        """Each one's mean score at the end, and the deviation of its lead over the rival."""
        own, other = self._query(points, owners), self._query(*rival)
        variance, covariance = self._prior_variance(own, other), self._covariance(own)
        white = (covariance - self._covariance(other)) @ self._whitener.T
        return covariance @ self._weights, np.sqrt(np.maximum(variance - np.einsum("ij,ij->i", white, white), 1e-12))

    def expect(self, point: np.ndarray) -> None:
        """Takes a new trial to end as predicted."""
        self._add(self._query(point[None], np.array([-2 - len(self._owners)])))

    def expect_ends(self) -> None:
        """Takes each curve to end as predicted. A new trial is then worth little beside one that is paused."""
        is_short = ~np.isin(self._curves, self._owners[self._times >= 1])
        query = _Query(self._columns[self._firsts[is_short]], self._curves[is_short])
        if is_short.any():
            self._add(query)

    def _add(self, query: _Query) -> None:
        """It changes no array in place, since copies of a model share them."""
        self._scores = np.append(self._scores, self._covariance(query) @ self._weights)
        self._columns = np.vstack([self._columns, query.columns])
        self._owners = np.append(self._owners, query.owners)
        self._times = np.append(self._times, np.ones(len(query.owners)))
        self._condition()

    def _query(self, points: np.ndarray, owners: np.ndarray) -> _Query:
        return _Query(self._encoder.columns(points), owners)

    def _covariance(self, query: _Query) -> np.ndarray:
        """With the data."""
        soon, shared = self._to_end
        return self._nearness(query) * soon + shared + self._late_effects(query.columns) @ self._late.T

    def _late_effects(self, columns: np.ndarray, times: np.ndarray | float = 1) -> np.ndarray:
        """As features: a slope and a bowl for each column."""
        shapes = np.hstack([np.sin(np.pi * columns), np.cos(2 * np.pi * columns) / 2])
        return shapes * (self._late_scale * np.reshape(times, (-1, 1)) ** 3)

    def _nearness(self, query: _Query) -> np.ndarray:
        """To the data, in space alone."""
        stretch = np.exp(-self._settings[len(_BELIEF) :])[self._encoder.owners]
        near = np.exp(self._settings[0]) * matern(query.columns * stretch, self._columns[self._firsts] * stretch)[0]
        near += np.exp(self._settings[1]) * (query.owners[:, None] == self._curves)
        return near[:, self._curve_of]

    def _prior_variance(self, left: _Query, right: _Query) -> np.ndarray:
        """Of their difference, row by row."""
        stretch = np.exp(-self._settings[len(_BELIEF) :])[self._encoder.owners]
        near = matern((left.columns - right.columns) * stretch, 0 * right.columns[:1])[0][:, 0]
        smooth, own = np.exp(self._settings[:2] + self._settings[4])
        late = ((self._late_effects(left.columns) - self._late_effects(right.columns)) ** 2).sum(axis=1)
        return 2 * (smooth * (1 - near) + own * (left.owners != right.owners)) + late

    @staticmethod
    def _noise(settings: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.exp(settings[2]) * _amplitude(settings, times) ** 2

    def _set_warp(self, losses: np.ndarray, latest: np.ndarray) -> None:
        """A logarithm of the gap to the best, so that diverged runs do not flatten the rest. Halves cannot overflow."""
        self._best = min(losses.min(), latest.min())
        gaps = latest / 2 - self._best / 2
        self._onset = float(np.quantile(gaps[gaps > 0], _ONSET)) if gaps.any() else np.ptp(losses / 2) or 1.0
        logs = np.log(losses / 2 - self._best / 2 + self._onset)
        self._ceiling = np.quantile(logs, 0.75) + 1
        logs = np.minimum(logs, self._ceiling)
        self._centre, self._spread = logs.mean(), logs.std() or 1.0

    def _parts(self, settings: np.ndarray, rows: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The two covariances among `rows` of the data, and their slopes by the lengths in space and in time."""
        stretch, pace = np.exp(-settings[len(_BELIEF) :])[self._encoder.owners], np.exp(-settings[3])
        scaled, times, owners = self._columns[rows] * stretch, self._times[rows], self._owners[rows]
        near, near_slope = matern(scaled, scaled)
        apart = np.sqrt(3) * pace * abs(times[:, None] - times)
        decay = np.exp(-apart) * _amplitude(settings, times)[:, None] * _amplitude(settings, times)
        soon, same = (1 + apart) * decay, np.exp(settings[1]) * (owners[:, None] == owners)
        near *= np.exp(settings[0])
        return near * soon, same * soon, np.exp(settings[0]) * near_slope * soon, (near + same) * apart**2 * decay

    def _fit(self, scores: np.ndarray, parameters: int) -> np.ndarray:
        """The settings' posterior mode. The best curves come first among the data."""
        rows = slice(_MAX_FITTED)
        columns, times, scores = self._columns[rows], self._times[rows], scores[rows]
        centre, width = np.vstack([_BELIEF, [(np.log(_LENGTH * np.sqrt(parameters)), 0.8)] * parameters]).T
        late = self._late_effects(columns, times)
        shared = _shared(times, times) + late @ late.T

        def evidence(surprise: np.ndarray) -> tuple[float, np.ndarray]:
            settings = centre + width * surprise
            smooth, own, by_space, by_time = self._parts(settings, rows)
            whitener = whiten(smooth + own + shared, noise := self._noise(settings, times))
            weights = (white := whitener @ scores) @ whitener
            pull = (whitener.T @ whitener - weights[:, None] * weights) / 2
            scaled, tension = columns * np.exp(-settings[len(_BELIEF) :])[self._encoder.owners], pull * by_space
            by_column = 2 * (tension.sum(axis=1) @ scaled**2 - (scaled * (tension @ scaled)).sum(axis=0))
            by_noise = noise * pull.diagonal()
            by_growth = 2 * ((pull * (smooth + own)).sum(axis=1) + by_noise) @ (times - 0.5)
            first = np.vdot(pull, smooth), np.vdot(pull, own), by_noise.sum(), np.vdot(pull, by_time), by_growth
            gradient = np.append(first, np.bincount(self._encoder.owners, by_column, parameters))
            loss = (white @ white + surprise @ surprise) / 2 - np.log(whitener.diagonal()).sum()
            return loss, gradient * width + surprise

        bounds, options = [(-4, 4)] * len(centre), {"maxfun": 12, "ftol": 1e-3, "gtol": 0.1}
        found = minimize(evidence, 0 * centre, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return centre + width * found.x


def _amplitude(settings: np.ndarray, times: np.ndarray) -> np.ndarray:
    return np.exp(settings[4] * (times - 0.5))


def _shared(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 2 + 2 * matern(left[:, None] / _SHARED_LENGTH, right[:, None] / _SHARED_LENGTH)[0]


def _checkpoints(length: int) -> list[int]:
    return sorted({max(round(length / _THINNING**power), 1) for power in range(_POINTS_A_CURVE - 1)} | {1})


def _level(curve: np.ndarray, steps: int) -> float:
    """With the reports just before it, against noise."""
    return statistics.median(curve[steps - 1 - steps // 8 : steps].tolist())


def _representatives(curves: Sequence[np.ndarray]) -> list[int]:
    """In turn the best, the longest and the latest."""
    orders = [np.argsort([each[-1] for each in curves]), np.argsort([-len(each) for each in curves], kind="stable")]
    turns = np.column_stack([*orders, np.arange(len(curves))[::-1]]).ravel()
    return list(dict.fromkeys(turns.tolist()))[:_MAX_CURVES]


class NewTrials:
    """The curve model in a surrogate's place. Its deviation is that of the lead over the best point so far."""

    def __init__(self, model: CurveModel, points: np.ndarray, boldness: float) -> None:
        model.expect_ends()
        self._boldness = boldness
        self._model, self.points, self.kept = model, points, np.arange(len(points))
        self._rival = points[[model.finals(points, np.full(len(points), -1)).argmin()]], np.array([-(10**9)])

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        means, doubts = self._model.against(points, np.full(len(points), -1), self._rival)
        return means, self._boldness * doubts

    def expect(self, point: np.ndarray) -> float:
        self._model.expect(point)
        return self.predict(point[None])[0][0]
