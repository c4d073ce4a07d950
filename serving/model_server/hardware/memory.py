"""Memory limits that the kernel enforces, where this process may make control groups of its own."""

import contextlib
import logging
import os
from pathlib import Path

import psutil

from .cgroups import Group, own_group

log = logging.getLogger("torchkiln.serve")


class MemoryGroups:
    def __init__(self, root: Path = Path("/")) -> None:
        self._parent = own_group("memory", root)
        self._has_warned = False

    def confine(self, pid: int, limit: int) -> Path | None:
        """The new group's folder, or None if the system does not let us make one."""
        cause = "there are no control groups"
        if self._parent:
            folder = self._parent.folder / f"kiln-instance-{pid}"
            try:
                _make_group(self._parent, folder, limit)
                (folder / "cgroup.procs").write_text(str(pid))
                return folder
            except OSError as error:
                release(folder)
                cause = str(error)
        if not self._has_warned:
            self._has_warned = True
            log.warning("Memory limits are kept by watching the instances, and swap is not ruled out: %s.", cause)
        return None


def release(folder: Path) -> None:
    with contextlib.suppress(OSError):  # A process that the handler detached may still be in it.
        folder.rmdir()


def _make_group(parent: Group, folder: Path, limit: int) -> None:
    if parent.version == 2:
        _hand_down_memory(parent.folder)
        required, optional = "memory.max", {"memory.swap.max": 0, "memory.oom.group": 1}
    else:
        required, optional = "memory.limit_in_bytes", {"memory.memsw.limit_in_bytes": limit, "memory.swappiness": 0}
    folder.mkdir(exist_ok=True)
    (folder / required).write_text(str(limit))
    for file, value in optional.items():
        if (folder / file).exists():  # A kernel that does not account for swap has none.
            (folder / file).write_text(str(value))


def _hand_down_memory(folder: Path) -> None:
    """A version 2 group can limit its children only once it holds no process itself, so ours move to a leaf."""
    if "memory" in (folder / "cgroup.subtree_control").read_text().split():
        return
    members = set(map(int, (folder / "cgroup.procs").read_text().split()))
    if not members <= {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}:
        raise OSError("the server shares its control group with other programs")
    (leaf := folder / "kiln-server").mkdir(exist_ok=True)
    for pid in members:
        (leaf / "cgroup.procs").write_text(str(pid))
    (folder / "cgroup.subtree_control").write_text("+memory")
