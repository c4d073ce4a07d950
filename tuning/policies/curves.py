"""A study's learning curves as arrays."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..records import State, StudySpec, TrialRecord, curve_losses, positions
from ..space import Space

if TYPE_CHECKING:
    from .gp.curves import CurveModel

_WITH_CURVES = State.RUNNING, State.PAUSED, State.STOPPED, State.COMPLETED
_UNKNOWN_END = 3  # Until a trial has completed, runs are taken to be this many times the longest curve.


class Curves:
    """A row for each trial that has one. A trial that is catching up has the longer curve of its earlier attempt."""

    def __init__(self, spec: StudySpec, trials: Sequence[TrialRecord], objective: int = 0) -> None:
        longest: dict[int, TrialRecord] = {}
        for each in trials:
            if len(each.curve) >= len(longest.setdefault(each.origin, each).curve):
                longest[each.origin] = each
        self._spec = spec
        self.trials = [each for each in trials if each.state in _WITH_CURVES and longest[each.origin].curve]
        shown = (each if each.state is State.COMPLETED and each.curve else longest[each.origin] for each in self.trials)
        self.losses = [_losses(spec, each, objective) for each in shown]
        self.points = positions(spec.space, self.trials)
        self.lengths = np.array(list(map(len, self.losses)), int)
        self.is_whole = np.array([each.state is State.COMPLETED for each in self.trials], bool)
        # Under value="best", a trial that diverges completes early, with a note.
        has_diverged = np.array([each.note is not None for each in self.trials], bool)
        self.whole_lengths = whole = self.lengths[self.is_whole & ~has_diverged]
        self.usual_length = int(np.median(whole)) if len(whole) else _UNKNOWN_END * int(self.lengths.max(initial=1))
        beyond = np.where(self.lengths > self.usual_length, self.lengths * 3 // 2, self.usual_length)
        self.ends = np.where(self.is_whole, self.lengths, beyond)

    def model(self) -> "CurveModel":
        """The scheduler and then the policy ask for the same one, which is fitted once."""
        arrays = self.points, self.lengths, self.ends, np.concatenate(self.losses)
        return copy.copy(_fitted(_Data(tuple(each.tobytes() for each in arrays), self._spec.space, self)))


@dataclass(frozen=True)
class _Data:
    contents: tuple[bytes, ...]
    space: Space = field(hash=False)
    curves: Curves = field(compare=False)


@functools.lru_cache(1)
def _fitted(data: _Data) -> "CurveModel":
    from .gp.curves import CurveModel  # SciPy's optimizers are slow to import.

    return CurveModel(data.space, data.curves.points, data.curves.losses, data.curves.ends)


def _losses(spec: StudySpec, trial: TrialRecord, objective: int) -> np.ndarray:
    losses = curve_losses(spec, trial)[:, objective]
    return np.minimum.accumulate(losses) if spec.value == "best" else losses
