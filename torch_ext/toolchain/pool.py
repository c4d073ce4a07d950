"""The threads that builds run on."""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
    except OSError:
        return cores
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


class BuildPool:
    """Runs one build a core, and each key once unless it fails."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._executor: ThreadPoolExecutor | None = None
        self._builds: dict[Hashable, Future[ctypes.CDLL]] = {}
        os.register_at_fork(before=self._drain, after_in_parent=self._lock.release, after_in_child=self._lock.release)

    def submit(self, key: Hashable, build: Callable[[], ctypes.CDLL]) -> Future[ctypes.CDLL]:
        with self._lock:
            future = self._builds.get(key)
            if future is None or future.cancelled() or (future.done() and future.exception()):
                if self._executor is None:
                    self._executor = ThreadPoolExecutor(usable_cores(), thread_name_prefix="kiln-build")
                future = self._builds[key] = self._executor.submit(build)
            return future

    def _drain(self) -> None:
        # Threads do not survive a fork, so a child would wait for ever on a build that was under way.
        self._lock.acquire()
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown()


# The cores and the loaded libraries belong to the process, so all toolchains share one pool.
POOL = BuildPool()
