"""The threads that builds run on."""

import ctypes
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

from ..system import at_fork, usable_cores


class BuildPool:
    """Runs one build a core, and each key once unless it fails. Guesses leave a core to the thread that made them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executors: dict[bool, ThreadPoolExecutor] = {}  # By whether they run guesses.
        self._builds: dict[Hashable, Future[ctypes.CDLL]] = {}
        self._guesses: set[Hashable] = set()
        at_fork(before=self._drain, after_in_parent=self._lock.release, after_in_child=self._lock.release)

    def submit(self, key: Hashable, build: Callable[[], ctypes.CDLL], is_guess: bool = False) -> Future[ctypes.CDLL]:
        with self._lock:
            if key in self._guesses and not is_guess:
                self._guesses.remove(key)
                self._builds[key].cancel()  # If it has not started, it need not wait for other guesses.
            future = self._builds.get(key)
            if future is None or future.cancelled() or (future.done() and future.exception()):
                if is_guess not in self._executors:
                    self._executors[is_guess] = ThreadPoolExecutor(max(usable_cores() - is_guess, 1), "kiln-build")
                future = self._builds[key] = self._executors[is_guess].submit(build)
                self._guesses |= {key} if is_guess else set()
            return future

    def drop_guesses(self) -> None:
        """Those that have not started. An exit or a fork would wait for them."""
        with self._lock:
            while self._guesses:
                self._builds[self._guesses.pop()].cancel()

    def _drain(self) -> None:
        # Threads do not survive a fork, so a child would wait for ever on a build that was under way.
        self._lock.acquire()
        while self._executors:
            self._executors.popitem()[1].shutdown()


# The cores and the loaded libraries belong to the process, so all toolchains share one pool.
POOL = BuildPool()
