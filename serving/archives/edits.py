"""Tells when the user has edited a lone handler's Python files or its settings."""

import asyncio
import contextlib
import logging
import os
import time
from collections import Counter
from pathlib import Path

from .manifest import CONFIG, Archive, outside_files
from .pinning import WRITE_LOG, digest, logged_writes, project_files

log = logging.getLogger("torchkiln.serve")

_POLL_SECONDS = 0.2
_MAX_BUSY = 0.1  # The share of the time that looking may take, in a large folder.
_MAX_LOADS = 3  # A file that changes during so many loads in a row is written by the load.


class EditWatcher:
    """It polls, since a mounted folder sends no events, and goes by content, since a save may change nothing."""

    def __init__(self, archive: Archive, scratch: Path) -> None:
        self._folder, self._write_log = archive.folder, str(scratch / WRITE_LOG)
        outside = outside_files(archive.manifest)
        self._named = [outside.get("configFile", archive.folder / CONFIG), *filter(None, [outside.get("modelFile")])]
        self._handler = archive.folder / (archive.entry("handler") or "").partition(":")[0]
        self._digests: dict[Path, tuple[object, bytes]] = {}  # Each with the status for which it holds.
        self._interruptions: Counter[Path] = Counter()
        self._known = self._look()

    async def next_edit(self, is_loading: bool) -> list[Path]:
        """The changed files, once they have come to rest: an editor may save in several steps, or several files."""
        if not is_loading:
            self._interruptions.clear()
        previous, pause = self._known, _POLL_SECONDS
        while True:
            await asyncio.sleep(pause)
            started = time.monotonic()
            current = await asyncio.to_thread(self._look)
            pause = max(_POLL_SECONDS, (time.monotonic() - started) / _MAX_BUSY)
            if not self._differences(previous, current):
                edited, self._known = self._differences(self._known, current), current
                if edited := [path for path in edited if not (is_loading and self._is_written_by_loads(path))]:
                    return edited
            previous = current

    async def take_in_load(self) -> list[Path]:
        """Call it when a load has ended. Gives the edits of its last moments, which `next_edit` has not."""
        current = await asyncio.to_thread(self._look)
        changed, self._known = self._differences(self._known, current), current
        return [path for path in changed if not self._is_written_by_loads(path)]

    def _is_written_by_loads(self, path: Path) -> bool:
        """Workers log their own writes, but not those of a program that they run."""
        self._interruptions[path] += path != self._handler
        if self._interruptions[path] < _MAX_LOADS:
            return False
        log.warning("%s changes whenever the handler loads, so this is not taken for an edit.", path)
        return True

    def _differences(self, before: dict[Path, bytes], after: dict[Path, bytes]) -> list[Path]:
        changed = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
        written = set(map(os.path.realpath, logged_writes(self._write_log))) if changed else set()
        return [path for path in changed if os.path.realpath(path) not in written]

    def _look(self) -> dict[Path, bytes]:
        digests = {}
        for path in *self._named, *(path for path in project_files(self._folder) if path.suffix == ".py"):
            with contextlib.suppress(OSError):  # Then it counts as missing.
                status, known = path.stat(), self._digests.get(path)
                stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                digests[path] = known if known and known[0] == stamp else (stamp, digest(str(path)))
        self._digests = digests
        return {path: content for path, (_, content) in digests.items()}
