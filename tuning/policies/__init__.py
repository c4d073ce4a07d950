"""Search algorithms, by name."""

from collections.abc import Sequence

from ..records import StudySpec, TrialRecord
from .policy import Policy

Prior = tuple[StudySpec, Sequence[TrialRecord]]


def make_policy(policy: Policy | str | None, priors: Sequence[Prior] = ()) -> Policy:
    raise NotImplementedError
