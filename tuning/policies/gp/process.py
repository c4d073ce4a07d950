"""One Gaussian process: its settings by their posterior mode, and its predictions."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from .kernel import JITTER, TERMS, Features, matern, polynomial_terms, polynomial_variances, whiten
from .warp import Warp

_OFFSET_VARIANCE = 4.0
_STEP = 1e-5
# A vector of settings holds logs of variances, the warp's two settings, and logs of lengths.
_NOISE, _RELATIVE_NOISE, _POWER, _ONSET = range(len(TERMS), len(TERMS) + 4)
_VARIANCES, _LENGTHS = slice(len(TERMS)), slice(_ONSET + 1, None)


class Belief(NamedTuple):
    """What is expected of the settings before the data are seen."""

    centre: np.ndarray
    width: np.ndarray
    low: np.ndarray
    high: np.ndarray


def belief(parameters: int, warp: Warp, is_warped: bool) -> Belief:
    rows = [(centre, width, -20.0, 7.0) for centre, width in TERMS.values()]
    rows += [(-6.0, 4.0, -23.0, 1.0), (-8.0, 4.0, -23.0, -3.0)]  # The two kinds of noise.
    rows += [(0.0, 0.7, -1.0, 1.0), (0.0, 1.5, warp.least_onset, 4.0)] if is_warped else [(1, 1, 1, 1), (0, 1, 0, 0)]
    # Points lie farther apart in more dimensions (Hvarfner et al. 2024).
    rows += [(np.log(0.25 * np.sqrt(parameters)), 0.8, -4.5, 4.0)] * parameters
    return Belief(*np.array(rows, float).T)


def _noise(settings: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """One part is the same everywhere. The other lets a bad trial be fitted loosely, so that good ones fit well."""
    return np.exp(settings[_NOISE]), np.exp(settings[_RELATIVE_NOISE]) * (scores - scores.min()) ** 2


class Evidence:
    """The negative log posterior of the settings, with its gradient."""

    def __init__(self, features: Features, owners: np.ndarray, warp: Warp, expected: Belief) -> None:
        self._columns, self._owners, self._warp, self._expected = features.columns, owners, warp, expected
        self._terms = np.array(polynomial_terms(features, features)).reshape(len(TERMS) - 1, -1)

    def __call__(self, settings: np.ndarray) -> tuple[float, np.ndarray]:
        size = len(self._columns)
        variances = np.exp(settings[_VARIANCES])
        scaled = self._columns * np.exp(-settings[_LENGTHS])[self._owners]
        scores, jacobian = self._warp(*settings[[_POWER, _ONSET]])
        noise, relative_noise = _noise(settings, scores)
        smooth, slope = matern(scaled, scaled)
        covariance = variances[0] * smooth + (variances[1:] @ self._terms).reshape(size, size) + _OFFSET_VARIANCE
        whitener = whiten(covariance, noise + relative_noise)
        inverse = whitener.T @ whitener
        white = whitener @ scores
        weights = white @ whitener
        surprise = (settings - self._expected.centre) / self._expected.width
        loss = (white @ white + surprise @ surprise) / 2 - np.log(whitener.diagonal()).sum() - jacobian

        pull = (inverse - weights[:, None] * weights) / 2  # The gradient by the covariance.
        gradient = surprise / self._expected.width
        gradient[0] += variances[0] * np.vdot(pull, smooth)
        gradient[1 : len(TERMS)] += variances[1:] * (self._terms @ pull.ravel())
        gradient[_NOISE] += noise * pull.trace()
        gradient[_RELATIVE_NOISE] += relative_noise @ pull.diagonal()
        stretch = pull * slope
        by_column = 2 * variances[0] * (stretch.sum(axis=1) @ scaled**2 - (scaled * (stretch @ scaled)).sum(axis=0))
        gradient[_LENGTHS] += np.bincount(self._owners, by_column, len(gradient[_LENGTHS]))
        if self._expected.low[_POWER] < self._expected.high[_POWER]:
            for index, step in ((_POWER, (_STEP, 0)), (_ONSET, (0, _STEP))):
                moved, moved_jacobian = self._warp(*(settings[[_POWER, _ONSET]] + step))
                by_noise = pull.diagonal() @ (_noise(settings, moved)[1] - relative_noise)
                gradient[index] += (weights @ (moved - scores) + by_noise - moved_jacobian + jacobian) / _STEP
        return loss, gradient

    def optimize(self) -> tuple[float, np.ndarray]:
        centre, width, low, high = self._expected

        def in_widths(point: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = self(point * width)
            return loss, gradient * width

        bounds = np.column_stack([low, high]) / width[:, None]
        options = {"maxfun": 30, "ftol": 1e-4, "gtol": 0.05}
        found = minimize(in_widths, centre / width, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        return found.fun, found.x * width


def fit(features: Features, owners: np.ndarray, parameters: int, warp: Warp) -> np.ndarray:
    """The likeliest settings. An exact polynomial is a narrow mode, so a fit without a warp always competes."""
    starts = (False,) if warp.is_flat else (False, True)
    fits = [Evidence(features, owners, warp, belief(parameters, warp, start)).optimize() for start in starts]
    return min(fits, key=lambda found: found[0])[1]


class Posterior:
    """In the warp's standard scores."""

    def __init__(self, features: Features, owners: np.ndarray, warp: Warp, settings: np.ndarray) -> None:
        self._variances = np.exp(settings[_VARIANCES])
        self._stretch = np.exp(-settings[_LENGTHS])[owners]
        scores, _ = warp(*settings[[_POWER, _ONSET]])
        self.scores, (self.noise, relative_noise) = scores, _noise(settings, scores)
        self._features = features
        self._whitener = whiten(self._covariance(features), self.noise + relative_noise)
        self._white_scores = self._whitener @ scores

    def _covariance(self, features: Features) -> np.ndarray:
        smooth, _ = matern(features.columns * self._stretch, self._features.columns * self._stretch)
        terms = [smooth, *polynomial_terms(features, self._features)]
        return sum((variance * term for variance, term in zip(self._variances, terms)), np.array(_OFFSET_VARIANCE))

    def _prior_variance(self, features: Features) -> np.ndarray:
        return self._variances[0] + _OFFSET_VARIANCE + self._variances[1:] @ polynomial_variances(features)

    def predict(self, features: Features) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation, without noise."""
        white = self._covariance(features) @ self._whitener.T
        variance = self._prior_variance(features) - (white**2).sum(axis=1)
        return white @ self._white_scores, np.sqrt(np.maximum(variance, 1e-14))

    def expect(self, features: Features) -> None:
        """Takes one point to be observed at its mean: no mean changes, and the deviation around it shrinks."""
        white = (self._covariance(features) @ self._whitener.T)[0]
        prior = self._prior_variance(features)[0]
        deviation = np.sqrt(max(prior - white @ white, 0) + self.noise + JITTER * prior)
        row = np.append(-white @ self._whitener, 1) / deviation
        self._whitener = np.vstack([np.pad(self._whitener, ((0, 0), (0, 1))), row])
        self._white_scores = np.append(self._white_scores, 0)
        self._features = Features(*map(np.vstack, zip(self._features, features)))
