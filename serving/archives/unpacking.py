"""Unpacks an archive that may come from anyone."""

import functools
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..errors import InvalidModel
from .manifest import is_inside

MAX_MEMBERS = 100_000


class _Member(NamedTuple):
    name: str
    size: int
    mode: int
    open: Callable[[], IO[bytes] | None]


def unpack(path: Path, destination: Path, max_bytes: int) -> None:
    size = 0
    try:
        members = _zip_members(path) if _is_zip(path) else _tar_members(path)
        for count, member in enumerate(members, 1):
            size += member.size  # Neither reader yields more than a member declares.
            if size > max_bytes:
                raise InvalidModel(f"{path.name} unpacks to more than max_unpacked_size, {max_bytes:,} bytes.")
            if count > MAX_MEMBERS:
                raise InvalidModel(f"{path.name} has more than {MAX_MEMBERS:,} members.")
            _extract(member, destination)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        zipped = ".war" if path.suffix == ".war" else ".mar"
        raise InvalidModel(f"{path.name} is damaged, or is neither a {zipped} nor a .tar.gz file: {error}") from None
    except OSError as error:
        raise InvalidModel(f"{path.name} cannot be unpacked: {error}") from None


def _is_zip(path: Path) -> bool:
    # `zipfile.is_zipfile` looks at the end, and would take a tar that ends with PyTorch weights for a zip.
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _extract(member: _Member, destination: Path) -> None:
    if not is_inside(member.name):
        raise InvalidModel(f"The archive's member {member.name!r} would leave the model's folder.")
    target = destination / member.name.replace("\\", "/")
    if stat.S_ISDIR(member.mode):
        target.mkdir(parents=True, exist_ok=True)
        return
    if not stat.S_ISREG(member.mode) or not (source := member.open()):
        raise InvalidModel(f"The archive's member {member.name!r} is a link or a device. Archives hold plain files.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with source, target.open("wb") as file:
        shutil.copyfileobj(source, file, 1 << 20)
    target.chmod(0o644 | member.mode & 0o111)


def _zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        # The largest first, so that an archive that is too large is refused before much of it is written.
        for info in sorted(archive.infolist(), key=lambda info: -info.file_size):
            mode = info.external_attr >> 16
            kind = stat.S_IFDIR if info.filename.endswith(("/", "\\")) else stat.S_IFMT(mode) or stat.S_IFREG
            yield _Member(info.filename, info.file_size, kind | mode & 0o777, functools.partial(archive.open, info))


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for info in archive:
            kind = stat.S_IFREG if info.isreg() else stat.S_IFDIR if info.isdir() else stat.S_IFLNK
            yield _Member(info.name, info.size, kind | info.mode & 0o777, functools.partial(archive.extractfile, info))
