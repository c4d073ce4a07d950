"""An objective over two parameters, averaged over the others: the partial dependence of a Gaussian process."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..importance import FEWEST_RESULTS
from ..policies.gp import one_blas_thread
from ..policies.gp.acquisition import Lattice
from ..policies.gp.surrogate import Surrogate
from ..policies.history import History
from ..records import StudySpec, TrialRecord
from .scales import MAX_DRAWN

_BACKGROUNDS = 24  # Trials that lend their values of the other parameters.


class Landscape:
    def __init__(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> None:
        """`spec` has one objective."""
        self._space, self._model = spec.space, None
        self._sign = spec.losses(1 if isinstance(spec.goal, str) else dict.fromkeys(spec.goal, 1))[0]
        history = History(spec, trials)
        history.losses = history.losses.clip(-MAX_DRAWN, MAX_DRAWN)
        rows = history.scored & history.is_near
        self._points = history.points[rows]
        if rows.sum() >= FEWEST_RESULTS and np.ptp(history.losses[rows]) > 0:
            with one_blas_thread():
                if spec.value == "last":
                    history.predict_finals(spec, trials)
                self._model = Surrogate(spec.space, self._points, history.losses[rows, 0], np.random.default_rng(0))

    def over(self, grid: Mapping[str, Sequence[Any]]) -> np.ndarray | None:
        """A row for each value of the second parameter. NaN where either is inactive; None if nothing is known."""
        columns = [list(self._space).index(name) for name in grid]
        having = self._points[np.isfinite(self._points[:, columns]).all(axis=1)]
        if self._model is None or len(having) < FEWEST_RESULTS:
            return None
        rng, lattice = np.random.default_rng(0), Lattice(self._space)
        x, y = (np.array(list(map(self._space[name].to_unit, values)), float) for name, values in grid.items())
        cells = np.stack(np.meshgrid(x, y), axis=-1).reshape(-1, 2)
        scores, counts = np.zeros((2, len(cells)))
        with one_blas_thread():
            for background in lattice.within(rng.permutation(having)[:_BACKGROUNDS], rng):
                points = np.tile(background, (len(scores), 1))
                points[:, columns] = cells
                points = lattice(points)
                is_active = np.isfinite(points[:, columns]).all(axis=1)
                scores += np.where(is_active, self._model.predict(points)[0], 0)
                counts += is_active
        # The mean is taken of the warped losses, so that a few diverged trials do not decide it.
        losses, warped = self._model.scale
        means = np.interp(scores / np.maximum(counts, 1), warped, losses.clip(-MAX_DRAWN, MAX_DRAWN))
        return np.where(counts > 0, self._sign * means, np.nan).reshape(len(y), len(x))
