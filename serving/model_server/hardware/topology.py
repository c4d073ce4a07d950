"""The cores, memory and GPUs that this process may use."""

import os
import platform
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from . import cgroups
from .gpus import Gpu, read_gpus


class Core(NamedTuple):
    node: int  # NUMA.
    cpus: tuple[int, ...]  # Its hyperthreads.


@dataclass(frozen=True)
class Topology:
    cores: tuple[Core, ...]
    memory: int
    quota: float | None = None  # CPU time, in CPUs.
    gpus: tuple[Gpu, ...] = ()
    first_gpu: int = 0  # Of a slice, its number on the whole machine.


def read_topology(
    root: Path = Path("/"), allowed: Collection[int] | None = None, max_gpus: int | None = None
) -> Topology:
    if allowed is None:
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    cores: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = folder / "topology/thread_siblings_list"
        cores.setdefault((node, siblings.read_text() if siblings.is_file() else str(cpu)), []).append(cpu)
    memory = psutil.virtual_memory().total
    return Topology(
        tuple(sorted(Core(node, tuple(cpus)) for (node, _), cpus in cores.items())),
        min(memory, cgroups.memory_limit(root) or memory),
        cgroups.cpu_quota(root),
        read_gpus()[:max_gpus],
    )


def cpu_name() -> str:
    facts = Path("/proc/cpuinfo")
    found = facts.is_file() and re.search(r"(?m)^model name\s*:\s*(.+)", facts.read_text())
    return found[1].strip() if found else platform.machine()


def pin(pid: int, cpus: Collection[int]) -> None:
    """Every thread of a process, where the system can. Threads that start later inherit it."""
    if not hasattr(os, "sched_setaffinity"):
        return
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        try:
            os.sched_setaffinity(int(thread.name), cpus)
        except ProcessLookupError:
            continue
