"""The folder of built libraries and stored plans.

An entry is a shared library or a plan, and then a seal, which the dynamic loader ignores. The seal ties the bytes to
the key, so a damaged or misplaced file is noticed before it is mapped, where it would crash the process.
Entries appear by rename, so sharing a folder is safe without locks. The lock on a build only saves doing it twice.
"""

import contextlib
import functools
import hashlib
import os
import re
import secrets
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from .errors import SettingError

FORMAT_VERSION = 1
DEFAULT_LIMIT = 1 << 30
ENGINES_LIMIT = 32 << 30  # They hold weights, so they have a limit of their own.

# The folder may be one that holds other things. Nothing is ever deleted unless its name has this form.
_OUR_NAME = re.compile(r"kiln-v\d+-[0-9a-f]{32}\.(so|plan|cpp|choice|engine|lock|[0-9a-f]{16}\.tmp)")
_SEAL_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600
_LONGEST_WAIT_SECONDS = 60  # For another process's build. It may have been suspended.


class CacheUsage(NamedTuple):
    libraries: int
    bytes: int


class _File(NamedTuple):
    used: float
    size: int
    path: Path

    @property
    def being_written(self) -> bool:
        return self.path.suffix == ".tmp" and time.time() - self.used < _ABANDONED_AFTER_SECONDS


class Cache:
    """Safe to use from several threads and processes."""

    def __init__(self, folder: Path, limit: int = DEFAULT_LIMIT) -> None:
        self.folder = folder
        self.limit = limit
        self._lock = threading.Lock()
        self._room = 0  # Bytes that may be written before the folder is measured again.
        self._warned = False

    def find(self, key: str) -> Path | None:
        """The library stored under `key`, if it is there and intact."""
        path = self._path(key, ".so")
        return None if self._unsealed(key, path) is None else path

    def find_plan(self, key: str) -> bytes | None:
        return self._unsealed(key, self._path(key, ".plan"))

    def store_plan(self, key: str, plan: bytes) -> None:
        if len(plan) <= self.limit // 4:  # One with very large constants would push out all else.
            self._write(self._path(key, ".plan"), plan + _seal(key, plan))

    def _unsealed(self, key: str, path: Path) -> bytes | None:
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if content[-_SEAL_BYTES:] != _seal(key, content[:-_SEAL_BYTES]):
            return None
        with contextlib.suppress(OSError):  # A read-only cache still serves what it has.
            os.utime(path)  # Access times are often switched off.
        return content[:-_SEAL_BYTES]

    @contextlib.contextmanager
    def building(self, key: str) -> Iterator[None]:
        """Waits while another process builds the same. The system frees the lock of one that dies."""
        path = self._path(key, ".lock")
        with contextlib.ExitStack() as stack:
            # A timeout is an OSError too. `store` reports a folder that cannot be written.
            with contextlib.suppress(OSError, NotImplementedError):
                stack.enter_context(filelock.FileLock(path, timeout=_LONGEST_WAIT_SECONDS))
                stack.callback(_delete, path)
            yield

    def store(self, key: str, library: bytes) -> Path | None:
        """Returns where the library now is, or None if the folder does not take it."""
        return self._write(self._path(key, ".so"), library + _seal(key, library))

    def recall(self, key: str) -> str:
        """A choice that auto-tuning made, or nothing. The caller knows which names are valid."""
        try:
            return self._path(key, ".choice").read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def remember(self, key: str, choice: str) -> None:
        self._write(self._path(key, ".choice"), choice.encode())

    def keep_source(self, key: str, source: str) -> Path | None:
        return self._write(self._path(key, ".cpp"), source.encode())

    def engine_path(self, key: str) -> Path:
        return self._path(key, ".engine")

    def evict_engines(self, keeping: Path) -> None:
        """The least recently used go first. A process that has mapped one keeps it."""
        engines = sorted(file for file in self._files() if file.path.suffix == ".engine")
        excess = _total(engines).bytes - ENGINES_LIMIT
        for file in engines:
            if excess > 0 and file.path != keeping:
                _delete(file.path)
                excess -= file.size

    def usage(self) -> CacheUsage:
        return _total(self._files())

    def clear(self) -> CacheUsage:
        """Deletes our files, of every format version, and returns what they came to."""
        files = [file for file in self._files() if not file.being_written]
        for file in files:
            file.path.unlink(missing_ok=True)
        return _total(files)

    def warn_unusable(self, error: OSError) -> None:
        with self._lock:
            warned, self._warned = self._warned, True
        if not warned:
            warnings.warn(
                f"torchkiln cannot use its kernel cache in {self.folder} ({error}), so each process builds its "
                "kernels anew. Set KILN_CACHE_DIR to a writable folder with free space.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _path(self, key: str, suffix: str) -> Path:
        return self.folder / f"kiln-v{FORMAT_VERSION}-{key}{suffix}"

    def _write(self, path: Path, content: bytes) -> Path | None:
        partial = path.with_suffix(f".{secrets.token_hex(8)}.tmp")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._make_room(len(content))
            partial.write_bytes(content)
            partial.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            self.warn_unusable(error)
            return None
        return path

    def _make_room(self, size: int) -> None:
        """Lists the folder at a process's first write, and then once for each sixteenth of the limit written."""
        with self._lock:
            self._room -= size
            if self._room >= 0:
                return
            files = [file for file in self._files() if file.path.suffix != ".engine"]
            self._room = self.limit // 16
            excess = _total(files).bytes + size + self._room - self.limit
            for file in sorted(files):
                if excess > 0 and not file.being_written:
                    _delete(file.path)
                    excess -= file.size

    def _files(self) -> list[_File]:
        files = []
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as entries:
            for entry in entries:
                if _OUR_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    with contextlib.suppress(FileNotFoundError):  # Another process has just evicted it.
                        status = entry.stat()
                        files.append(_File(status.st_mtime, status.st_size, Path(entry.path)))
        return files


def current_cache() -> Cache:
    """The cache that KILN_CACHE_DIR and KILN_CACHE_SIZE describe."""
    if not (folder := os.environ.get("KILN_CACHE_DIR")):
        import platformdirs  # Here, so that a bare checkout runs without it.

        folder = platformdirs.user_cache_dir("torchkiln")
    size = os.environ.get("KILN_CACHE_SIZE", "").strip()
    return _shared_cache(os.path.abspath(os.path.expanduser(folder)), parse_size(size) if size else DEFAULT_LIMIT)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", text.strip().upper())
    if match is None:
        raise SettingError(f"KILN_CACHE_SIZE is {text!r}; give a number of bytes, or a size such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


@functools.cache
def _shared_cache(folder: str, limit: int) -> Cache:
    return Cache(Path(folder), limit)


def _delete(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):  # Gone, another user's, or in use on Windows.
        path.unlink()


def _seal(key: str, library: bytes) -> bytes:
    return hashlib.sha256(f"kiln-v{FORMAT_VERSION}-{key}".encode() + library).digest()


def _total(files: list[_File]) -> CacheUsage:
    return CacheUsage(sum(file.path.suffix == ".so" for file in files), sum(file.size for file in files))
