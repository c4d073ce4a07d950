"""Which parameters matter: Sobol's total effects, on a Gaussian process fitted to the results."""

from collections.abc import Sequence

import numpy as np

from .policies.gp import one_blas_thread
from .policies.history import History
from .records import StudySpec, TrialRecord

__all__ = ["importances"]

FEWEST_RESULTS = 4
_SAMPLES = 512


def importances(spec: StudySpec, trials: Sequence[TrialRecord]) -> dict[str, float]:
    """Shares that add up to 1, the largest first, averaged over the objectives. Empty until the results differ."""
    from .policies.gp.acquisition import Lattice  # SciPy's optimizers are slow to import.
    from .policies.gp.surrogate import Surrogate

    history, lattice, rng = History(spec, trials), Lattice(spec.space), np.random.default_rng(0)
    rows = history.scored & history.is_near
    if rows.sum() < FEWEST_RESULTS:
        return {}
    size = len(spec.space)
    base, other = rng.random((2, _SAMPLES, size))
    shares = np.zeros(size)
    with one_blas_thread():
        history.predict_finals(spec, trials)
        for losses in history.losses[rows].T:
            if losses.min() == losses.max():
                continue
            model = Surrogate(spec.space, history.points[rows], losses, rng)
            before, _ = model.predict(lattice(base))
            redrawn = (np.where(np.arange(size) == index, other, base) for index in range(size))
            effects = np.array([np.mean((model.predict(lattice(points))[0] - before) ** 2) for points in redrawn])
            shares += effects / (effects.sum() or 1)
    if not shares.any():
        return {}
    return dict(sorted(zip(spec.space, (shares / shares.sum()).tolist()), key=lambda pair: -pair[1]))
