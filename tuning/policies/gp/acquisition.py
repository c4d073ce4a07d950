"""What a point is worth trying, and the search for the points that are worth most."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy.optimize import minimize
from scipy.special import erfcx, ndtr

from ...parameters import Int, is_ordered
from ...space import Space

Score = Callable[[np.ndarray], np.ndarray]
_ELITE = 8
_STEP = 1e-5


def log_expected_improvement(gain: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Still tells points apart where the improvement itself underflows (Ament et al. 2023)."""
    z = gain / deviation
    above, below = np.maximum(z, -1), np.clip(z, -1e6, -1)
    direct = np.log(above * ndtr(above) + np.exp(-(above**2) / 2) / np.sqrt(2 * np.pi))
    tail = np.log1p(below * np.sqrt(np.pi / 2) * erfcx(-below / np.sqrt(2))) - (z**2 + np.log(2 * np.pi)) / 2
    return np.log(deviation) + np.where(z > -1, direct, tail)


class Lattice:
    """Moves many positions at once to where a trial would have them: rounded, and NaN if inactive."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.ordered = np.array([is_ordered(parameter) for parameter in space.values()])
        self.spacing = np.array([1 / (parameter.count or np.inf) for parameter in space.values()])
        self.is_uneven = np.array([isinstance(parameter, Int) and parameter.log for parameter in space.values()])
        self._conditions = [
            (index, list(space).index(parent), [space[parent].to_unit(value) for value in values])
            for index, parameter in enumerate(space.values())
            for parent, values in parameter.conditions.items()
        ]

    @staticmethod
    def within(points: np.ndarray, rng: Generator) -> np.ndarray:
        """The nearest positions in the unit cube, with random ones for absent parameters."""
        return np.where(np.isnan(points), rng.random(points.shape), points.clip(0, 1))

    def __call__(self, points: np.ndarray) -> np.ndarray:
        points = points.copy()
        for column, parameter in zip(points.T, self._space.values()):
            if isinstance(parameter, Int) and parameter.log:
                start, end = parameter.ends
                whole = np.round(np.exp(start + column * (end - start))).clip(
                    float(parameter.low), float(parameter.high)
                )
                column[:] = (np.log(whole) - start) / (end - start) if end > start else 0.5
            elif count := float(parameter.count or 0):
                column[:] = (np.minimum(np.floor(column * count), count - 1) + 0.5) / count
        for index, parent, positions in self._conditions:
            points[~(abs(points[:, parent, None] - positions) < 1e-12).any(axis=1), index] = np.nan
        return points


def search(
    score: Score, lattice: Lattice, starts: np.ndarray, low: np.ndarray, high: np.ndarray, rng: Generator
) -> np.ndarray:
    """Positions within the bounds, the most promising first: by evolution, and then by the gradient."""
    size = len(low)
    points = np.vstack([rng.uniform(low, high, (96, size)), mutants(starts, 160, lattice, rng).clip(low, high)])
    scores = score(lattice(points))
    for _ in range(3):
        _, distinct = np.unique(-scores, return_index=True)
        children = mutants(points[distinct[:_ELITE]], 96, lattice, rng).clip(low, high)
        points, scores = np.vstack([points, children]), np.append(scores, score(lattice(children)))
    _, distinct = np.unique(-scores, return_index=True)
    points = points[distinct]
    return np.vstack([_polish(score, lattice, points[0], low, high), points])


def mutants(parents: np.ndarray, count: int, lattice: Lattice, rng: Generator) -> np.ndarray:
    size = parents.shape[1]
    points = parents[(len(parents) * rng.random(count) ** 2).astype(int)]
    steps = np.maximum(10 ** rng.uniform(-2.5, -0.4, (count, 1)), lattice.spacing)
    moved = np.where(lattice.ordered, points + steps * rng.normal(size=points.shape), rng.random(points.shape))
    changed = rng.random(points.shape) < float(size) ** -rng.random((count, 1))
    changed[np.arange(count), rng.integers(size, size=count)] = True
    return np.where(changed, moved, points)


def _polish(score: Score, lattice: Lattice, point: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Along the parameters that are continuous or nearly so. One batch of differences gives the gradient."""
    start = lattice(point[None])[0]
    free = np.flatnonzero(lattice.ordered & (lattice.spacing < 0.02) & ~np.isnan(start))
    if not len(free):
        return point
    offsets = _STEP * np.vstack([np.zeros(len(free)), np.eye(len(free)), -np.eye(len(free))])
    batch = np.tile(start, (len(offsets), 1))
    unit = 0.02  # The optimizer's first step has length 1.

    def descend(position: np.ndarray) -> tuple[float, np.ndarray]:
        batch[:, free] = position * unit + offsets
        scores = score(batch)
        return -scores[0], (scores[1 + len(free) :] - scores[1 : 1 + len(free)]) * (unit / (2 * _STEP))

    bounds = np.column_stack([low[free], high[free]]) / unit
    options = {"maxfun": 20, "maxls": 8, "ftol": 1e-4}
    found = minimize(descend, start[free] / unit, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    polished = point.copy()
    polished[free] = found.x * unit
    return polished
