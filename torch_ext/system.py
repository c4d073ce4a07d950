"""What belongs to the whole process: its cores, its forks and its garbage collector."""

import contextlib
import gc
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, core_quota() or cores)


def core_quota(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The tightest limit on CPU time of this process's control group and those above it, in whole cores."""
    folders: list[Path] = []
    for line in membership.read_text(encoding="utf-8").splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # Version 2 names none.
            group = PurePosixPath(name.lstrip("/"))
            folders += [root / controllers / each for each in (group, *group.parents)]
    return min(filter(None, map(_quota_of, folders)), default=None)


def _quota_of(group: Path) -> int | None:
    files = [group / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    words = [word for file in files if os.access(file, os.R_OK) for word in file.read_text(encoding="utf-8").split()]
    return math.ceil(int(words[0]) / int(words[1])) if words and words[0].isdigit() else None


def is_forked() -> bool:
    """Whether Linux has made this process by a fork alone, which may have come before torchkiln was imported."""
    status, forked_without_exec = Path("/proc/self/stat"), 0x40
    return status.exists() and bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & forked_without_exec)


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, which Windows lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
