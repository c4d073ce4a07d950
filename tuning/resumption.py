"""Where on its learning curve a trial goes on when it runs a lost one again.

A function that yields or reports bare values does not say whether it has loaded a checkpoint or started over, so that
is inferred from its folder and from its first value.
"""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from .records import WENT_ON, StudySpec, TrialRecord, Value


def latest_attempt(trial: TrialRecord, records: Sequence[TrialRecord]) -> TrialRecord | None:
    """The last of the trial's earlier attempts that has a curve."""
    first = trial.first_attempt
    earlier = [] if first is None else records[first : trial.number]
    return next((each for each in reversed(earlier) if first in (each.number, each.first_attempt) and each.curve), None)


class Resumption:
    """Made before the trial's function has touched the folder."""

    def __init__(self, earlier: TrialRecord, folder: Path) -> None:
        self.earlier, self._folder = earlier, folder
        self._read_at = _access_times(folder)

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._read_at)

    def step_of(self, value: Value, spec: StudySpec) -> int:
        """The step of the first value that the trial reports."""
        curve = self.earlier.curve
        if not self.has_checkpoint:
            return 0
        # Files may be logs, which nothing reads back. Where reads leave no trace, the value has to decide.
        read_at = _access_times(self._folder)
        has_read = any(read_at.get(path, before) > before for path, before in self._read_at.items())
        # The checkpoint may be older than the last report. Deterministic training then repeats a value exactly.
        # After a pause it is one step older at most, and any other equal value is a tie, as accuracies often are.
        steps = list(curve)
        if (self.earlier.note or "").startswith(WENT_ON):
            steps = steps[-1:] if has_read else steps[:1] + steps[1:][-1:]
            if has_read and len(curve) == 1:
                steps = []  # A checkpoint comes after a step.
        if len(repeated := [step for step in steps if curve[step] == value]) == 1:
            return repeated[0]
        to_start, to_end = (math.dist(spec.losses(value), spec.losses(curve[end(curve)])) for end in (min, max))
        return max(curve) + 1 if has_read or to_end < to_start else 0


def loads_checkpoints(records: Sequence[TrialRecord]) -> bool:
    """False if the latest trial that ran again started over. Then files in a trial's folder save no step."""
    for each in reversed(records):
        if each.reports and (earlier := latest_attempt(each, records)) and len(earlier.curve) > 1:
            return len(each.curve) > each.reports
    return True


def _access_times(folder: Path) -> dict[Path, int]:
    times = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # An old checkpoint may be deleted meanwhile.
            times[path] = path.stat().st_atime_ns
    return times
