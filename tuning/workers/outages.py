"""Runs of failures that are too long to be the parameters' fault."""

import itertools
import math
from collections.abc import Sequence

from ..records import State, TrialRecord
from ..storage.store import Update
from ..study import Study

_AT_THE_START = 3
_FEWEST, _MOST = 5, 25
_CHANCE = 1e-4  # Of so long a run, at the rate at which trials have failed before it.


def find_outage(records: Sequence[TrialRecord]) -> list[TrialRecord]:
    """Trials are taken in the order of their starts: failures end sooner, and would otherwise seem to come in runs."""
    before = failed_before = 0
    # A trial that was paused before the step at which the others fail is no success.
    depth = min((len(each.curve) for each in records if each.state is State.FAILED), default=0)
    untested = {each.number for each in records if each.state is State.PAUSED and len(each.curve) <= depth}
    counted = (each for each in records if each.state is not State.LOST and each.number not in untested)
    for has_failed, group in itertools.groupby(counted, lambda each: each.state is State.FAILED):
        run = list(group)
        if has_failed:
            if len(run) >= _limit(before, failed_before) or any(each.in_outage for each in run):
                return run
            failed_before += len(run)
        before += len(run)
    return []


def _limit(trials: int, failures: int) -> int:
    if not trials:
        return _AT_THE_START
    rate = (failures + 0.5) / (trials + 1)
    return min(max(math.ceil(math.log(_CHANCE) / math.log(rate)), _FEWEST), _MOST)


def mark_outage(study: Study, failures: Sequence[TrialRecord]) -> None:
    """The mark stops the other workers, and keeps policies from learning from these trials."""
    for each in failures:
        if not each.in_outage:
            study.store.update(study.name, each.number, Update(study_uid=study.mirror.uid, in_outage=True))
    study.mirror.refresh()
