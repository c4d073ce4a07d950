"""Renews the leases of a process's running trials, so that only those of dead workers run out."""

import logging
import threading
import time
import weakref
from collections.abc import Callable

from .mirror import Mirror
from .records import State
from .storage.store import StoreUnreachable, UnknownStudy, Update

logger = logging.getLogger("torchkiln.tuning")
MISSED_BEATS = 6  # A worker that is only busy or briefly cut off keeps its trial.
_HELD = State.RUNNING, State.PAUSED


class Heartbeat:
    """Its thread lives only while there is a trial to look after."""

    def __init__(self, mirror: Mirror, seconds: float) -> None:
        self._store, self._name, self._uid, self.seconds = mirror.store, mirror.name, mirror.uid, seconds
        self._numbers: set[int] = set()
        self._turn = threading.Lock()
        self._is_beating = False

    @property
    def lease(self) -> float:
        return self.seconds * MISSED_BEATS

    def add(self, number: int) -> None:
        with self._turn:
            self._numbers.add(number)
            if not self._is_beating:
                self._is_beating = True
                arguments = weakref.ref(self), self.seconds
                threading.Thread(target=_keep_beating, args=arguments, name="kiln-heartbeat", daemon=True).start()

    def discard(self, number: int) -> None:
        with self._turn:
            self._numbers.discard(number)

    def beat(self) -> bool:
        """Returns whether there is anything left to beat for."""
        with self._turn:
            numbers = list(self._numbers)
            self._is_beating = bool(numbers)
        for number in numbers:
            try:
                if self._store.update(self._name, number, Update(study_uid=self._uid)) not in _HELD:
                    self.discard(number)
            except (StoreUnreachable, UnknownStudy) as error:
                logger.warning("Trial %d missed a heartbeat: %s", number, error)
        return bool(numbers)


def _keep_beating(reference: Callable[[], Heartbeat | None], seconds: float) -> None:
    """Nobody can finish the trials of a study that has been garbage-collected, so their leases are left to run out."""
    while True:
        time.sleep(seconds)
        heartbeat = reference()
        if heartbeat is None or not heartbeat.beat():
            return
        del heartbeat
