"""Makes a worker load what its version's other workers have loaded, or else fail. `pinning.py` makes the record."""

import contextlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from ..errors import InvalidModel
from .pinning import Pins, Stamp, digest, logged_writes


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        # For tracebacks and TorchScript. linecache never reloads an entry that has no time.
        lines = importlib.util.decode_source(self._source).split("\n")
        linecache.cache[self.path] = len(self._source), None, [f"{line}\n" for line in lines], self.path
        return self.source_to_code(self._source, self.path)


class _PinnedFinder:
    def __init__(self, pins: Pins) -> None:
        self._pins = pins

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and (loader := pinned_loader(self._pins, name, spec.origin)):
            spec.loader = loader
        return spec


def pinned_loader(pins: Pins | None, name: str, path: str) -> SourceFileLoader | None:
    source = pins.sources.get(os.path.abspath(path)) if pins else None
    return None if source is None else _PinnedLoader(name, path, source)


@contextlib.contextmanager
def pinned(pins: Pins | None) -> Iterator[None]:
    """Load the handler inside this. Imports get the recorded sources, also afterwards."""
    if not pins:
        yield
        return
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder(pins))
    changed = {path for path, stamp in pins.stamps.items() if _has_changed(path, stamp)}
    changed |= {path for path, source in pins.sources.items() if _read(path) != source}
    times = {path: _modified(path) for path in changed}
    _log_writes(pins)
    with _noting_reads(changed) as read:
        try:
            yield
        finally:  # If the load has failed, a changed file is the likely cause.
            # What the handler itself writes, such as a cache or an export, is no edit. Native code logs no write.
            own = logged_writes(pins.write_log)
            own |= {path for path in changed if _modified(path) != times[path]}
            _refuse((changed - own) & (read | pins.weights))


def _modified(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def _has_changed(path: str, stamp: Stamp) -> bool:
    try:
        status = os.stat(path)
        if stamp.digest and status.st_size == stamp.size:
            return digest(path) != stamp.digest
        return (status.st_size, status.st_mtime_ns) != (stamp.size, stamp.modified)
    except OSError:
        return True


def _log_writes(pins: Pins) -> None:
    """From now on, and before each write happens, so that a worker that finds the change also finds it logged."""
    stamped, logged = {os.path.realpath(path): path for path in pins.stamps}, set()

    def log_write(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            file = arguments[1]
        elif event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
            file = arguments[0]
        else:
            return
        # An error here would fail the handler's own call. Under a launcher, the log may be out of reach.
        with contextlib.suppress(OSError, ValueError):
            if isinstance(file, int) or (path := os.path.realpath(os.fsdecode(file))) in logged:
                return
            if path in stamped or (pins.is_watched and path.endswith((".py", ".yaml", ".yml"))):
                logged.add(path)
                with open(pins.write_log, "ab") as log:
                    log.write(os.fsencode(stamped.get(path, path)) + b"\0")

    if stamped or pins.is_watched:
        sys.addaudithook(log_write)


@contextlib.contextmanager
def _noting_reads(paths: Collection[str]) -> Iterator[set[str]]:
    """Gives those of the files that Python has opened only to read. A handler may also run a source file itself."""
    watched: dict[str, str] = {}
    read: set[str] = set()
    for path in paths:
        bytecode = [importlib.util.cache_from_source(path)] if path.endswith(".py") else []
        watched |= dict.fromkeys([path, os.path.realpath(path), *bytecode], path)

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and watched and not isinstance(arguments[0], int):
            file, _, flags = arguments
            if flags & os.O_ACCMODE == os.O_RDONLY and (path := watched.get(os.path.abspath(os.fsdecode(file)))):
                read.add(path)

    if watched:  # A hook cannot be removed.
        sys.addaudithook(note)
    try:
        yield read
    finally:
        watched.clear()


def _refuse(changed: set[str]) -> None:
    if changed:
        raise InvalidModel(
            f"{', '.join(sorted(changed))} changed after this version was loaded, so this worker would not answer as "
            "the others do. Put back what was there, or serve the new files: restart, or register the model again."
        )
