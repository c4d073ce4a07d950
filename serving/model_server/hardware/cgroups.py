"""This process's control groups (Linux), of either version."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Group(NamedTuple):
    version: int
    folder: Path
    mount: Path

    def values(self, file: str) -> Iterator[list[str]]:
        """The file's words in this group and in each one above it, whose limits hold too."""
        for folder in self.folder, *self.folder.parents:
            if folder.is_relative_to(self.mount) and (folder / file).is_file():
                yield (folder / file).read_text().split()


def own_group(controller: str, root: Path) -> Group | None:
    memberships, mounts = root / "proc/self/cgroup", root / "proc/self/mountinfo"
    if not (memberships.is_file() and mounts.is_file()):
        return None
    lines = [line.split(":", 2) for line in memberships.read_text().splitlines()]
    paths = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}
    version, path = (1, paths[controller]) if controller in paths else (2, paths.get(""))
    for fields in map(str.split, mounts.read_text().splitlines()):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if path and (kind == "cgroup2" if version == 2 else kind == "cgroup" and controller in options):
            mount = root / fields[4].lstrip("/")
            # In a container the mount may begin at the container's own group.
            return Group(
                version, mount / path.relative_to(fields[3]) if path.is_relative_to(fields[3]) else mount, mount
            )
    return None


def cpu_quota(root: Path) -> float | None:
    """In CPUs."""
    if not (group := own_group("cpu", root)):
        return None
    if group.version == 2:
        pairs = list(group.values("cpu.max"))
    else:
        pairs = [a + b for a, b in zip(group.values("cpu.cfs_quota_us"), group.values("cpu.cfs_period_us"))]
    return min((int(quota) / int(period) for quota, period in pairs if quota.isdigit()), default=None)


def memory_limit(root: Path) -> int | None:
    if not (group := own_group("memory", root)):
        return None
    limits = group.values("memory.max" if group.version == 2 else "memory.limit_in_bytes")
    return min((int(limit) for (limit,) in limits if limit.isdigit()), default=None)
