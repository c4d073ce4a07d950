"""Losses made fit for a Gaussian process: a Box-Cox transform of the gap to the best, then standard scores."""

import copy

import numpy as np


class Warp:
    """Its two settings are a power (1 changes nothing, 0 is a logarithm) and the log of the gap where it sets in."""

    def __init__(self, losses: np.ndarray) -> None:
        gaps = losses / 2 - losses.min() / 2  # Halves cannot overflow.
        positive = np.unique(gaps[gaps > 0])
        self.is_flat = not len(positive)
        self._best, self._typical = losses.min(), 1.0 if self.is_flat else positive[(len(positive) - 1) // 2]
        self.gaps = self._gaps(losses)
        # The likelihood grows without bound as the onset nears 0, for the best loss then seems ever more exact.
        least = 1.0 if self.is_flat else positive[len(positive) // 10] / self._typical
        self.least_onset = float(np.log(np.clip(least, 1e-12, 0.5)))

    def _gaps(self, losses: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.minimum((losses / 2 - self._best / 2) / self._typical, 1e30)

    def over(self, losses: np.ndarray) -> "Warp":
        """Of more losses with the same best, on which the settings mean the same."""
        wider = copy.copy(self)
        wider.gaps = self._gaps(losses)
        wider.is_flat = not wider.gaps.any()
        return wider

    def __call__(self, power: float, onset: float) -> tuple[np.ndarray, float]:
        """The scores, and the log of the Jacobian that makes likelihoods under different settings comparable."""
        if self.is_flat:
            return self.gaps, 0.0
        logs = np.log1p(self.gaps * np.exp(-onset))
        warped = np.expm1(power * logs) / power if abs(power) > 1e-12 else logs
        warped = warped - warped.sum() / len(logs)
        spread = np.sqrt(warped @ warped / len(logs))
        return warped / spread, (power - 1) * logs.sum() - len(logs) * (onset + np.log(spread))
