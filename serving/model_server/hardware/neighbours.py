"""What other programs leave of a server's cores and memory."""

import contextlib
import math
import os
import time

import psutil

from .topology import Topology

_SMOOTHING_SECONDS = 5


class Neighbours:
    def __init__(self, topology: Topology, servers_on_machine: int) -> None:
        self.load = 0.0  # Their share of the cores.
        self._topology, self._servers = topology, servers_on_machine
        self._cpus = [cpu for core in topology.cores for cpu in core.cpus]
        self._own = _cpu_seconds([os.getpid()])
        self._weight = 0.0  # Of all looks so far. Without it a new server would seem idle, and draw instances.
        self._looked_at, self._busy = time.monotonic(), self._busy_seconds()

    def look(self, instance_pids: list[int]) -> None:
        now, busy, own = time.monotonic(), self._busy_seconds(), _cpu_seconds([os.getpid(), *instance_pids])
        theirs = busy - self._busy - sum(seconds - self._own.get(pid, 0) for pid, seconds in own.items())
        span = max(now - self._looked_at, 1e-3)
        # Clock ticks are coarse, so one look may give more than all or less than none. The average evens that out.
        weight = -math.expm1(-span / _SMOOTHING_SECONDS)
        self._weight += (1 - self._weight) * weight
        load = self.load + (theirs / span / len(self._cpus) - self.load) * weight / self._weight
        self.load, self._looked_at, self._busy, self._own = min(max(load, 0), 1), now, busy, own

    def memory_left(self, own_bytes: int) -> int:
        """For this server's instances, counting what they hold now."""
        return min(self._topology.memory, own_bytes + psutil.virtual_memory().available // self._servers)

    def _busy_seconds(self) -> float:
        times = psutil.cpu_times(percpu=True)
        own = [times[cpu] for cpu in self._cpus if cpu < len(times)]
        return sum(each.user + each.nice + each.system + getattr(each, "steal", 0) for each in own)


def _cpu_seconds(pids: list[int]) -> dict[int, float]:
    seconds = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            seconds[pid] = sum(psutil.Process(pid).cpu_times()[:4])
    return seconds
