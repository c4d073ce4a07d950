"""The default policy."""

from collections.abc import Sequence

from ..records import StudySpec, TrialRecord
from .mutation import Annealing

Prior = tuple[StudySpec, Sequence[TrialRecord]]


def GPBandit(priors: Sequence[Prior] = ()) -> Annealing:
    return Annealing()
