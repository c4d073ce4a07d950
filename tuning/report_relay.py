"""Carries reports from a process that a trial has started to the trial's own, which alone can judge and record them."""

import contextvars
import multiprocessing
import os
import threading
from collections.abc import Mapping
from typing import Any

from .reporting import Monitor
from .trial import Stop, Trial

_POLL_SECONDS = 0.2


class Relay:
    """Made inside the trial, and inherited or unpickled by the other process. Its thread ends with the trial."""

    def __init__(self, trial: Trial, monitor: Monitor) -> None:
        self._trial: Trial | None = trial
        self._pid, self._is_closed = os.getpid(), False
        self.ending: BaseException | None = None  # What a report has raised, for the trial's own thread to raise.
        self._own_end, self._other_end = multiprocessing.Pipe()
        serve = contextvars.copy_context().run
        threading.Thread(target=serve, args=(self._serve, monitor), name="kiln-reports", daemon=True).start()

    def __getstate__(self) -> dict[str, Any]:
        return {"_other_end": self._other_end, "_pid": self._pid, "_trial": None, "_is_closed": False, "ending": None}

    @property
    def is_elsewhere(self) -> bool:
        """Whether this is the other process."""
        return os.getpid() != self._pid

    @property
    def is_open(self) -> bool:
        return not self._is_closed and (self._trial is None or self._trial.number in self._trial.study.visits)

    def close(self) -> None:
        self._is_closed = True

    def report(self, logged: Mapping[str, float], step: int) -> bool:
        """From the other process. False if the training should end."""
        if self._trial is not None:  # A fork has both ends, and would wait for ever if the trial's process died.
            self._own_end.close()
        self._other_end.send((logged, step))
        return bool(self._other_end.recv())

    def _serve(self, monitor: Monitor) -> None:
        with self._own_end, self._other_end:
            while self.is_open:
                if self._own_end.poll(_POLL_SECONDS):
                    try:
                        monitor.report(*self._own_end.recv())
                    except (Stop, Exception) as ending:
                        self.ending = ending
                    self._own_end.send(self.ending is None)
