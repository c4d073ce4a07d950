"""What a search algorithm is."""

from collections.abc import Collection, Sequence

from numpy.random import Generator

from ..records import StudySpec, TrialRecord
from ..space import Params


class Policy:
    """A function of the trials so far, running ones included. It needs no state, so any worker can ask it."""

    def suggest(self, spec: StudySpec, trials: Sequence[TrialRecord], count: int, rng: Generator) -> list[Params]:
        """Parameters for `count` more trials. Fewer means that there is nothing else to try."""
        raise NotImplementedError

    def stop(self, spec: StudySpec, trials: Sequence[TrialRecord]) -> Collection[int]:
        """The numbers of the running trials that should end now."""
        return ()
