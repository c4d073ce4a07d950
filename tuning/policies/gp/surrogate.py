"""A model of the loss over a space, which may stand on the model of an earlier study."""

import numpy as np
from numpy.random import Generator

from ...space import Space
from ..history import ranks
from .kernel import Encoder, Features
from .process import Posterior, fit
from .warp import Warp

_MAX_FITTED = 128  # Trials that choose the settings, at a cubic cost for each step.
_MAX_KEPT = 384  # Trials that the predictions rest on.


class Surrogate:
    """One level of the stack of residual processes (Golovin et al. 2017).

    The mean below enters with a factor that is inferred with the residuals. The studies may then differ in scale,
    and an unrelated one fades away.
    """

    def __init__(
        self,
        space: Space,
        points: np.ndarray,
        losses: np.ndarray,
        rng: Generator,
        below: "Surrogate | None" = None,
    ) -> None:
        self.trials = len(points)
        self.kept = kept = _representatives(points, losses, _MAX_KEPT, rng)
        self.points, losses = points[kept], losses[kept]
        self._below, self._encode = below, Encoder(space, self.points)
        self._own_share = 1.0
        if below is not None:
            expected, _ = below.predict(self.points)
            self._trend_centre, self._trend_scale = expected.mean(), max(expected.std(), 0.01)
            agreement = max(12 * np.mean((ranks(expected) - 0.5) * (ranks(losses) - 0.5)), 0)
            self._own_share = self.trials / (self.trials + agreement**4 * below.trials)
        features, _ = self._features(self.points)
        few = _representatives(self.points, losses, _MAX_FITTED, rng)
        fitted = Features(*(each[few] for each in features))
        warp = Warp(losses[few])
        settings = fit(fitted, self._encode.owners, len(space), warp)
        self._posterior = Posterior(features, self._encode.owners, warp.over(losses), settings)
        self.scale = np.sort(losses), np.sort(self._posterior.scores)  # The warp, as a table.
        self.noise = self._posterior.noise

    def _features(self, points: np.ndarray) -> tuple[Features, np.ndarray | float]:
        if self._below is None:
            return self._encode(points, points[:, :0]), 1.0
        mean, deviation = self._below.predict(points)
        trend = (mean - self._trend_centre) / self._trend_scale
        return self._encode(points, trend[:, None]), deviation / self._trend_scale

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation, in standard scores."""
        features, below = self._features(points)
        mean, own = self._posterior.predict(features)
        return mean, own**self._own_share * np.minimum(below, own) ** (1 - self._own_share)

    def expect(self, point: np.ndarray) -> float:
        """Leaves nothing to be learnt at a point whose trial is running or gave no value. Returns the mean there."""
        features, _ = self._features(point[None])
        self._posterior.expect(features)
        return self._posterior.predict(features)[0][0]


def _representatives(points: np.ndarray, losses: np.ndarray, most: int, rng: Generator) -> np.ndarray:
    """Indices of the best trials, the nearest to the very best, the latest, and a sample of the others."""
    if len(points) <= most:
        return np.arange(len(points))
    priority = rng.random(len(points))
    filled = np.nan_to_num(points, nan=0.5)
    distances = ((filled - filled[losses.argmin()]) ** 2).sum(axis=1)
    priority[np.lexsort([priority, losses])[: most // 4]] = -1
    priority[np.argsort(distances)[: most // 4]] = -1
    priority[-most // 4 :] = -1
    return np.sort(np.argsort(priority)[:most])
