"""Which trial a worker runs next, and for how long. Under a launcher, only the first rank has a say."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..freeze_thaw import Choices, FreezeThaw, Plan
from ..records import State, TrialRecord
from ..resumption import latest_attempt, loads_checkpoints
from ..study import POLL_SECONDS, SearchExhausted, Study
from ..trial import Trial
from .outages import find_outage, mark_outage
from .random_streams import RandomStreams
from .running import Verdict

_SHARE_OF_THE_OTHERS = 0.4  # Of the steps, until a run has ended. A budget of two runs then ends one.


@dataclass(frozen=True)
class Task:
    function: Callable[..., Any]
    fixed: Mapping[str, Any]
    trials: int | None  # The study's total.
    deadline: float | None  # By time.time(). No trial starts after it.
    first_number: int  # Earlier trials belong to earlier runs.
    streams: RandomStreams | None = None  # The script's, for workers in other processes.
    steps: int | None = None  # The study's total.
    stops: int = 0  # The study's count when this run began.

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline


class Turns:
    def __init__(self, study: Study, task: Task, handle: str | None, alive: Collection[int]) -> None:
        """`alive` are the paused trials whose generators the worker holds."""
        self._study, self._mirror, self._task, self._handle, self._alive = study, study.mirror, task, handle, alive
        self.scheduler = study.stopping if isinstance(study.stopping, FreezeThaw) else None
        self.ranking: list[int | None] = []  # As of the last plan.
        self._reports: float = 1  # At which the running trial is asked about again.
        self._next_plan: Plan | None = None
        self._is_exhausted, self._loads_checkpoints = False, True
        self._has_had_its_last_turn = False

    def next(self) -> Trial | None:
        pause, plan, self._next_plan = POLL_SECONDS, self._next_plan, None
        while not self._is_over():
            plan = plan or self._plan(None)
            if trial := self._take(plan):
                self._has_had_its_last_turn = self._task.is_late and plan.reports == math.inf
                return trial
            was_wanted = bool(plan.ranking)
            plan = None
            self._mirror.refresh()
            if not was_wanted:
                self._stop_the_rest()
            is_idle = not (was_wanted if self.scheduler else self._may_start())
            if self._task.is_late or (is_idle and not self._others_are_at_work()):
                break
            # Another worker may yet die, and leave its trial to this one.
            time.sleep(pause)
            pause = min(pause * 1.5, 1)
        return None

    def verdict(self, trial: Trial, is_free_to_pause: bool) -> Verdict:
        """After each of its reports."""
        if trial.should_stop(asks_rule=not self.scheduler):
            return "stop"
        if not self.scheduler:
            self._wait_for_the_longest(trial)
        if self._steps_left <= 0:
            if self._is_at_a_known_end(trial.record):
                return "go"
            return "pause" if self.scheduler else "stop"
        if self.scheduler and self._must_leave_steps_to_another(trial.record):
            return "pause"
        if not self.scheduler or len(trial.curve) < self._reports:
            return "go"
        if self._is_over():
            return "pause"
        if not is_free_to_pause and not any(map(_is_whole, self._mirror.records)):
            return "go"  # This may be its last step, and a function that runs again may count on having one left.
        plan = self._plan(trial.record)
        if plan.ranking[:1] != [trial.number] and not is_free_to_pause and self._is_worth_keeping(trial, plan):
            plan = Plan([trial.number], math.ceil(1.5 * len(trial.curve)))
        if plan.ranking[:1] == [trial.number]:
            self._reports = plan.reports
            return "go"
        self._next_plan = plan
        return "pause"

    def _is_worth_keeping(self, trial: Trial, plan: Plan) -> bool:
        """It is the best so far, and to pause would mean to run it again."""
        is_best = [each for each in plan.ranking if each is not None][:1] == [trial.number]
        return is_best and len(trial.curve) > 1 and not self._has_checkpoint(trial.record)

    def _must_leave_steps_to_another(self, own: TrialRecord | None) -> bool:
        """Until a run has ended, the last steps go to the longest. Shared out, they might end none."""
        if self._task.steps is None or any(map(_is_whole, self._mirror.records)):
            return False
        running = (each for each in self._mirror.records if each.state is State.RUNNING)
        living = [each for each in running if self._is_living(each.number)]
        # The oldest of those that are about as long. Two that run abreast would each find itself ahead after its step.
        least = 0.75 * max((len(each.curve) for each in living), default=0)
        longest = next((each for each in living if len(each.curve) >= least), None)
        if longest is None or (own and own.number == longest.number):
            return False
        by_others = self._mirror.steps - longest.reports
        return self._steps_left < 3 * len(longest.curve) or by_others >= _SHARE_OF_THE_OTHERS * self._task.steps

    def _is_living(self, number: int) -> bool:
        """Of a running trial. One without a lease may be left over from an earlier run."""
        has_no_lease = self._mirror.rows[number].lease is None
        return number >= self._task.first_number if has_no_lease else not self._mirror.is_unclaimed(number)

    def _wait_for_the_longest(self, trial: Trial) -> None:
        """Under a rule that cannot pause."""
        while self._must_leave_steps_to_another(trial.record) and not self._is_over():
            time.sleep(POLL_SECONDS)
            self._mirror.refresh()

    @property
    def _steps_left(self) -> float:
        return math.inf if self._task.steps is None else self._task.steps - self._mirror.steps

    def _is_over(self) -> bool:
        mirror = self._mirror
        if mirror.counts[State.FAILED] and (outage := find_outage(mirror.records[self._task.first_number :])):
            mark_outage(self._study, outage)
            return True
        is_late = self._task.is_late and (not self.scheduler or self._has_had_its_last_turn)
        return is_late or mirror.stops > self._task.stops or self._steps_left <= 0

    def _may_start(self) -> bool:
        mirror, limit = self._mirror, self._task.trials
        has_room = limit is None or len(mirror.records) - mirror.counts[State.LOST] < limit
        return has_room and not self._task.is_late and (bool(mirror.queued) or not self._is_exhausted)

    def _plan(self, running: TrialRecord | None) -> Plan:
        if not self.scheduler:
            return Plan([None] * (self._may_start() or bool(self._mirror.silent()) or self._handle is not None))
        records = self._mirror.refresh()
        if not running and self._mirror.silent() and not self._task.is_late:
            return Plan([None])  # The claim marks them lost, and takes one over.
        if not running and self._must_leave_steps_to_another(None):
            return Plan([])
        self._loads_checkpoints = loads_checkpoints(records)
        if not running and self._mirror.queued and self._may_start():
            return Plan([None])
        steps_again = {each.number: self._steps_again(each) for each in self._paused()}
        steps_again |= {running.number: 0} if running else {}
        choices = Choices(steps_again, self._may_start(), self._steps_left, self._task.is_late)
        plan = self.scheduler.plan(self._study.spec, records, choices)
        self.ranking = plan.ranking
        return plan

    def _take(self, plan: Plan) -> Trial | None:
        if not plan.ranking:
            return None
        self._reports = plan.reports
        if (number := plan.ranking[0]) is not None and number in self._alive:
            return trial if (trial := Trial(self._study, number)).thaw() else None
        try:
            taken = self._study.claim(self._handle, self._task.trials, resumes=number)
        except SearchExhausted:
            self._is_exhausted = True
            return None
        if taken and (earlier := latest_attempt(taken.record, self._mirror.records)):
            self._reports = max(self._reports, len(earlier.curve))
        if not taken:
            self._mirror.refresh()
        return taken

    def _paused(self) -> list[TrialRecord]:
        """Those that no other living worker holds, and that the budget can take beyond where they were."""
        paused = (each for each in self._mirror.records if each.state is State.PAUSED)
        free = (each for each in paused if each.number in self._alive or self._mirror.is_unclaimed(each.number))
        left = self._steps_left
        return [each for each in free if len(each.curve) < left or self._steps_again(each) < left]

    def _steps_again(self, trial: TrialRecord) -> int:
        return 0 if trial.number in self._alive or self._has_checkpoint(trial) else len(trial.curve)

    def _has_checkpoint(self, trial: TrialRecord) -> bool:
        return self._loads_checkpoints and any(self._study.folder_of(trial).glob("*"))

    def _is_at_a_known_end(self, trial: TrialRecord) -> bool:
        """Then it most likely has no step left to run, and can complete within the budget."""
        lengths = {len(each.curve) for each in self._mirror.records if _is_whole(each)}
        return self._steps_left == 0 and len(trial.curve) in lengths

    def _others_are_at_work(self) -> bool:
        return bool(self._mirror.counts[State.RUNNING])

    def _stop_the_rest(self) -> None:
        """Unless only the time is up: then a later run may go on with them."""
        if self.scheduler and not (self._task.is_late or self._may_start() or self._must_leave_steps_to_another(None)):
            for each in self._paused():
                Trial(self._study, each.number).prune()


def _is_whole(trial: TrialRecord) -> bool:
    """One that has diverged completes early, with a note."""
    return trial.state is State.COMPLETED and trial.note is None
