"""Holds up a fork while a thread of ours is at work.

A child inherits the locks that other threads hold, but not the threads. So a validation loader's worker that is forked
while a transform draws random numbers would wait forever for the generator's lock.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

_PATIENCE_SECONDS = 10  # A thread that takes longer is waiting for data, and holds no such lock.


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._working: set[int] = set()
        self._forking: set[int] = set()

    @contextlib.contextmanager
    def work(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._working.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(threading.get_ident())
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forking.add(threading.get_ident())  # A source may start workers in our own thread.
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._working <= self._forking, _PATIENCE_SECONDS)

    def open(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()


_gate = _Gate()
without_forks = _gate.work
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)
