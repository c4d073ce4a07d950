"""Records a model's folder as it is at registration, for a folder that is served in place and so may be edited.

Copying the folder would cost as much as its weights, and move it away from the files around it. So sources are kept,
and other files only get a stamp. `pinned.py` applies both in each worker.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from .manifest import Archive
from .project import is_named_as_secret, is_tool_folder

# The folder may be a whole home folder, so the search is bounded. It begins with the nearest files.
_MAX_FOLDERS, _MAX_ENTRIES, _MAX_STAMPS = 2000, 2000, 10_000
_MAX_SOURCE_BYTES = 8 << 20
_MAX_DIGESTED_BYTES, _LARGEST_DIGESTED = 64 << 20, 4 << 20
WRITE_LOG = "written"  # In the scratch folder.
_LOG_SUFFIXES = {".log", ".out"}
# Native code opens these, unseen by Python.
_NATIVE_SUFFIXES = {".pt2", ".kiln", ".onnx", ".gguf", ".so", ".safetensors"}
_LOADS_TORCHSCRIPT = re.compile(rb"\bjit\b|_load_torchscript_model")


class Stamp(NamedTuple):
    size: int
    modified: int  # In nanoseconds.
    digest: bytes | None  # Of a small file.


class Pins(NamedTuple):
    """What a model's folder held when its version was loaded, by absolute path."""

    sources: dict[str, bytes]
    stamps: dict[str, Stamp]  # Of the other files.
    weights: set[str]  # Those among them that a worker loads for certain.
    write_log: str  # A file in which workers list those that their handler writes.
    is_watched: bool = False  # By --reload. Then they also list the Python and YAML files that are no stamp's.

    def to_json(self) -> str:
        """Unlike MessagePack, it holds the names of files that are not UTF-8."""
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, text: str) -> "Pins":
        return msgspec.convert(json.loads(text), cls)


def pin(archive: Archive, handler: str, scratch: Path, is_watched: bool = False) -> Pins:
    named = {key: archive.folder / name for key in ("modelFile", "serializedFile") if (name := archive.entry(key))}
    handler_file = archive.folder / f"{Path(handler.partition(':')[0]).name.removesuffix('.py')}.py"
    files = itertools.chain([handler_file], named.values(), project_files(archive.folder), _sources_on_path())
    pins, source_bytes, digested_bytes = Pins({}, {}, set(), str(scratch / WRITE_LOG), is_watched), 0, 0
    for path in dict.fromkeys(map(os.path.abspath, files)):
        with contextlib.suppress(OSError):  # A worker could not read it either.
            status = os.stat(path)
            if path.endswith(".py") and source_bytes + status.st_size <= _MAX_SOURCE_BYTES:
                pins.sources[path] = Path(path).read_bytes()
                source_bytes += status.st_size
            elif len(pins.stamps) < _MAX_STAMPS:
                is_digested = status.st_size <= min(_LARGEST_DIGESTED, _MAX_DIGESTED_BYTES - digested_bytes)
                pins.stamps[path] = Stamp(status.st_size, status.st_mtime_ns, digest(path) if is_digested else None)
                digested_bytes += status.st_size * is_digested

    mentions = pins.sources.get(os.path.abspath(handler_file), b"").decode(errors="replace") + str(archive.config())
    # Only TorchScript loads a .pt file natively. Any other may be one that the handler saves, which is unseen too.
    native = _NATIVE_SUFFIXES | {".pt" for source in pins.sources.values() if _LOADS_TORCHSCRIPT.search(source)}
    for file in map(Path, pins.stamps):
        is_pretrained = file.suffix == ".safetensors" and (
            file.parent == archive.folder or file.parent.name in mentions
        )
        if is_pretrained or (file.suffix in native and file.name in mentions):
            pins.weights.add(str(file))
    pins.weights.update(pins.stamps.keys() & map(os.path.abspath, named.values()))
    return pins


def digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def logged_writes(write_log: str) -> set[str]:
    with contextlib.suppress(OSError):
        return set(os.fsdecode(Path(write_log).read_bytes()).split("\0")[:-1])
    return set()


def project_files(root: Path) -> Iterator[Path]:
    """Without logs and secrets, which change while a model is served."""
    folders = deque([root])
    for _ in range(_MAX_FOLDERS):
        if not folders:
            return
        with contextlib.suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in itertools.islice(entries, _MAX_ENTRIES):
                path = Path(entry.path)
                if entry.is_dir() and not is_tool_folder(path):
                    folders.append(path)
                elif entry.is_file() and path.suffix not in _LOG_SUFFIXES and not is_named_as_secret(path):
                    yield path


def _sources_on_path() -> Iterator[Path]:
    """Those of PYTHONPATH, except where it names installed packages."""
    for root in map(Path, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))):
        if not any(root.glob("*.dist-info")):
            yield from (path for path in project_files(root) if path.suffix == ".py")
