"""A worker: takes trials until the study has enough."""

import contextlib
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..records import State
from ..study import Study
from ..trial import Trial
from .pausing import Compilations, Paused
from .ranks import Ranks
from .running import OUT_OF_MEMORY, Outcome, Verdict, record, run_trial
from .settings import read_settings
from .turns import Task, Turns

logger = logging.getLogger("torchkiln.tuning")

_TROUBLES = (State.FAILED, State.INFEASIBLE)


class Worker:
    def __init__(
        self,
        study: Study,
        task: Task,
        ranks: Ranks | None = None,
        handle: str | None = None,
        on_turn: Callable[[], None] = lambda: None,
    ) -> None:
        self._study, self._task, self._ranks, self._on_turn = study, task, ranks or Ranks(), on_turn
        self._paused: dict[int, Paused] = {}
        self._turns, self._compilations = Turns(study, task, handle, self._paused), Compilations()
        self._most_paused = self._turns.scheduler.alive if self._turns.scheduler else 0

    def run(self) -> None:
        try:
            while (trial := self._next_together()) is not None:
                try:
                    self._run(trial)
                except BaseException:
                    if self._ranks.rank == 0 and trial.state is State.RUNNING:
                        trial.abandon("Its worker was interrupted.")
                    raise
                self._on_turn()
        finally:
            self._let_go(list(self._paused))

    def _next_together(self) -> Trial | None:
        trial = self._turns.next() if self._ranks.rank == 0 else None
        number, surplus = self._ranks.announce([trial and trial.number, self._surplus(trial)])
        if self._ranks.rank:
            self._study.mirror.refresh()
        self._let_go(surplus)
        return None if number is None else Trial(self._study, number)

    def _surplus(self, chosen: Trial | None) -> list[int]:
        """The paused trials that have ended, and the least promising of too many."""
        records, places = self._study.mirror.records, {number: n for n, number in enumerate(self._turns.ranking)}
        others = [number for number in self._paused if not (chosen and chosen.number == number)]
        waiting = [number for number in others if records[number].state is State.PAUSED]
        kept = sorted(waiting, key=lambda number: places.get(number, len(places)))[: self._most_paused]
        return [number for number in others if number not in kept]

    def _let_go(self, numbers: list[int]) -> None:
        """Any worker may then run them again, from their checkpoints if they have any."""
        for number in numbers:
            trial = Trial(self._study, number)
            if (outcome := run_trial(self._paused.pop(number).close, _Unheard(trial))).state is State.FAILED:
                logger.warning("The paused trial %d raised an error as it was closed:\n%s", number, outcome.note)
            if self._ranks.rank == 0:
                trial.pause(is_held=False)

    def _run(self, trial: Trial) -> None:
        settings = read_settings() if self._turns.scheduler else {}
        reporter, paused = _Reporter(trial, self._ranks, self._turns), self._paused.pop(trial.number, None)
        if not paused:
            self._compilations.note_start()
            if self._task.streams:
                self._task.streams.enter(trial.number)
        generator, arguments = paused and paused.thaw(), {**self._task.fixed, **trial.params}
        with self._compilations.beside_paused() if self._turns.scheduler else contextlib.nullcontext():
            own = run_trial(lambda: generator or self._task.function(**arguments), reporter)
        if own.generator:
            self._paused[trial.number] = Paused(own.generator, settings)
        self._compilations.reset_if_due(bool(self._paused))
        outcome = self._agree_on(own, reporter)
        others = [number for number in self._paused if number != trial.number]
        if outcome.note.startswith(OUT_OF_MEMORY) and others:  # It may fit once they are gone.
            self._most_paused = len(others) // 2
            self._let_go(others)
            outcome = Outcome(State.LOST, "It ran out of memory beside paused trials.")
        if self._ranks.rank == 0:
            record(trial, outcome)

    def _agree_on(self, outcome: Outcome, reporter: "_Reporter") -> Outcome:
        if reporter.endings is None:
            reporter.endings = self._ranks.gather([outcome.state, outcome.note])
        else:
            reporter.endings[self._ranks.rank] = [outcome.state, outcome.note] if outcome.note else None
        troubles = (Outcome(State(end[0]), end[1]) for end in reporter.endings if end and end[0] in _TROUBLES)
        return next(troubles, outcome)


@dataclass
class _Unheard:
    """For a generator's `finally` blocks, which belong to its trial but make no step."""

    trial: Trial

    def report(self, value: Any, step: int | None, metrics: Mapping[str, Any], is_yielded: bool) -> Verdict:
        return "go"


@dataclass
class _Reporter:
    """In each round a rank says either that it is reporting (None) or how its function has ended."""

    trial: Trial
    ranks: Ranks
    turns: Turns
    endings: list[Any] | None = None  # Once some rank has ended.
    _turn: threading.Lock = field(default_factory=threading.Lock)  # Or two threads could take the same step.

    def report(self, value: Any, step: int | None, metrics: Mapping[str, Any], is_yielded: bool) -> Verdict:
        with self._turn:
            if self.endings is None and any(said := self.ranks.gather(None)):
                self.endings = said
            if self.endings is not None:
                return "stop"
            verdict: Verdict = "stop"
            try:
                if self.ranks.rank == 0 and self.trial.state in (State.RUNNING, State.LOST):
                    self.trial.report(value, step, **metrics)
                    verdict = self.turns.verdict(self.trial, is_yielded)
            finally:
                verdict = self.ranks.announce(verdict)
            return verdict
