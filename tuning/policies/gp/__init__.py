"""The Gaussian-process bandit. Imports run: warp and kernel -> process -> surrogate and acquisition -> bandit."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from numpy.random import Generator
from threadpoolctl import ThreadpoolController

from ...records import StudySpec, TrialRecord
from ...space import Params
from ..history import Prior
from ..policy import Policy


class GPBandit(Policy):
    """Bayesian optimization. `priors` are earlier studies to learn from, the most relevant last."""

    def __init__(self, priors: Sequence[Prior] = ()) -> None:
        self.priors = list(priors)

    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        from .bandit import suggest  # SciPy's optimizers are slow to import.

        with one_blas_thread():
            return suggest(spec, trials, count, rng, self.priors)


def one_blas_thread() -> AbstractContextManager[Any]:
    """On matrices this small, more threads only wait for each other and for the user's."""
    return _thread_pools().limit(limits=1, user_api="blas")


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
