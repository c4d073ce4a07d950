"""The covariance: Matérn-5/2 with a length for each parameter, plus a Bayesian polynomial of the second degree."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from ...parameters import is_ordered
from ...space import Space

JITTER = 1e-11
# The log of each term's variance: where its prior is centred, and how wide that is.
TERMS = {
    "matern": (-0.5, 2.0),
    "linear": (-1.0, 2.0),
    "bowl": (-1.0, 3.0),
    "squares": (-2.0, 3.0),
    "products": (-2.0, 3.0),
    "trend": (0.0, 2.0),
}


class Features(NamedTuple):
    columns: np.ndarray  # One for an ordered parameter, and one for each value of a Choice.
    linear: np.ndarray
    bowl: np.ndarray
    squares: np.ndarray
    trend: np.ndarray


class Encoder:
    """From positions to features. An absent parameter sits in the middle, or has none of its choices."""

    def __init__(self, space: Space, points: np.ndarray) -> None:
        ordered = np.array([is_ordered(parameter) for parameter in space.values()])
        self._ordered = np.flatnonzero(ordered)
        seen = [
            (index, position)
            for index in np.flatnonzero(~ordered)
            for position in np.unique(points[:, index])
            if not np.isnan(position)
        ]
        self._choices = np.array([index for index, _ in seen], int)
        self._positions = np.array([position for _, position in seen])
        self.owners = np.concatenate([self._ordered, self._choices])  # The parameter of each column.
        self._scale = np.sqrt(12 / len(space))  # Each polynomial term then has a variance of about 1.

    def columns(self, points: np.ndarray) -> np.ndarray:
        numbers = np.where(np.isnan(points), 0, points - 0.5)[:, self._ordered]
        if not len(self._choices):
            return numbers
        return np.hstack([numbers, 0.5 * (abs(points[:, self._choices] - self._positions) < 1e-9)])

    def __call__(self, points: np.ndarray, trend: np.ndarray) -> Features:
        columns = self.columns(points)
        squares = (columns[:, : len(self._ordered)] * self._scale) ** 2
        size = np.sqrt(points.shape[1])
        return Features(columns, columns * self._scale, squares.sum(axis=1, keepdims=True), squares * size, trend)


def polynomial_terms(left: Features, right: Features) -> list[np.ndarray]:
    """In the order of TERMS, after the first."""
    linear = left.linear @ right.linear.T
    return [linear, left.bowl * right.bowl.T, left.squares @ right.squares.T, linear**2, left.trend @ right.trend.T]


def polynomial_variances(features: Features) -> list[np.ndarray]:
    linear, bowl, squares, trend = ((each**2).sum(axis=1) for each in features[1:])
    return [linear, bowl, squares, linear**2, trend]


def matern(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Between rows already divided by their lengths; and -2 times its derivative by the squared distance."""
    squared = (left**2).sum(axis=1)[:, None] + (right**2).sum(axis=1) - 2 * left @ right.T
    distance = np.sqrt(5 * np.maximum(squared, 0))
    decay = np.exp(-distance)
    first = (1 + distance) * decay
    return first + distance**2 / 3 * decay, 5 / 3 * first


def whiten(covariance: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """The inverse of the Cholesky factor. Adds to the diagonal in place, and more if rounding demands it."""
    diagonal = covariance.diagonal().copy()
    for jitter in (JITTER, 1e-8, 1e-5, 1e-2):
        np.fill_diagonal(covariance, diagonal * (1 + jitter) + noise)
        factor, failure = lapack.dpotrf(covariance, lower=True)
        if not failure:
            return lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    raise np.linalg.LinAlgError("The covariance is not positive definite.")
