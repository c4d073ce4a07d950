"""Where trials give a value: a Gaussian-process classifier with a probit link, by expectation propagation."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import log_ndtr

from ...space import Space
from .kernel import Encoder, matern, whiten

_MAX_TRIALS = 160
_SWEEPS = 16


class _Shape(NamedTuple):
    """Variances of a kernel's terms. They are large because the edge of a region is sharp."""

    plane: float
    bend: float
    patches: float
    length: float = 1.0  # Of the patches.


_SHAPES = (
    _Shape(0, 0, 0),  # Trials fail by chance, wherever they are.
    _Shape(10, 0, 0),
    _Shape(1e6, 0, 0),
    _Shape(1e5, 1e5, 0),
    _Shape(1e4, 0, 1e4, 0.5),
    _Shape(10, 0, 100, 0.15),
)


class Feasibility:
    def __init__(self, space: Space, points: np.ndarray, is_feasible: np.ndarray, rng: Generator) -> None:
        # Of many trials, the latest are kept, and the rarer outcome gets as much room as the other.
        priority = rng.random(len(points)) * np.where(is_feasible, is_feasible.sum(), (~is_feasible).sum())
        priority[-_MAX_TRIALS // 2 :] = -1
        kept = np.argsort(priority)[:_MAX_TRIALS]
        self._encoder, self._root = Encoder(space, points[kept]), np.sqrt(len(space))
        self._columns = self._encoder.columns(points[kept])
        signs = np.where(is_feasible[kept], 1.0, -1.0)
        fits = [(*_propagate(self._covariance(shape, self._columns), signs), shape) for shape in _SHAPES]
        _, self._weights, self._whitener, self._shape = max(fits, key=lambda fit: fit[0])

    def _covariance(self, shape: _Shape, columns: np.ndarray) -> np.ndarray:
        products = columns @ self._columns.T
        covariance = 1 + shape.plane * (0.25 + products) + shape.bend * products**2
        if shape.patches:
            length = shape.length * self._root
            covariance += shape.patches * matern(columns / length, self._columns / length)[0]
        return covariance

    def margin(self, points: np.ndarray) -> np.ndarray:
        """The chance of a value, as a quantile of the normal distribution."""
        shape, columns = self._shape, self._encoder.columns(points)
        covariance, squares = self._covariance(shape, columns), (columns**2).sum(axis=1)
        prior = 1 + shape.plane * (0.25 + squares) + shape.bend * squares**2 + shape.patches
        variance = prior - ((covariance @ self._whitener.T) ** 2).sum(axis=1)
        return covariance @ self._weights / np.sqrt(1 + np.maximum(variance, 0))


def _propagate(covariance: np.ndarray, signs: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """The log likelihood of each label given the others, summed; the mean's weights; and the variance's whitener."""
    precision, shift = np.zeros((2, len(signs)))
    mean, variance = np.zeros(len(signs)), covariance.diagonal()
    for _ in range(_SWEEPS):
        cavity = 1 / np.maximum(1 / variance - precision, 1e-12)
        cavity_mean = cavity * (mean / variance - shift)
        spread = np.sqrt(1 + cavity)
        z = (signs * cavity_mean / spread).clip(-30, 30)
        likelihoods = log_ndtr(z)
        ratio = np.exp(-(z**2) / 2 - likelihoods) / np.sqrt(2 * np.pi)
        curvature = ratio * (z + ratio) / spread**2
        wanted = curvature / (1 - cavity * curvature)
        # All the sites move at once, so each goes only half way.
        shift = (shift + wanted * cavity_mean + signs * ratio / spread * (1 + cavity * wanted)) / 2
        precision = (precision + wanted) / 2
        root = np.sqrt(precision)
        whitener = whiten(root[:, None] * covariance * root, 1.0) * root
        white = whitener @ covariance
        weights = shift - white @ shift @ whitener
        mean, variance = covariance @ weights, np.maximum(covariance.diagonal() - (white**2).sum(axis=0), 1e-9)
    return likelihoods.sum(), weights, whitener
