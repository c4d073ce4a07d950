"""Packs a model's files for the machines that cannot read the master's."""

import asyncio
import logging
import os
import tarfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from ..archives.durable import replacing
from ..archives.manifest import CHECKPOINT_HANDLER, FILE_KEYS, outside_files
from ..archives.project import is_secret, is_tool_folder
from ..archives.unpacking import MAX_MEMBERS
from ..config.server import ServerSettings
from ..errors import InvalidModel
from ..logs import LOG
from ..transport.records import Deployment
from .fleet import ClusterConfig

log = logging.getLogger("torchkiln.serve")

_PART_BYTES = 4 << 20


class Bundles:
    """Each is packed once, perhaps by an earlier master, so that every node gets the same files."""

    def __init__(self, config: ClusterConfig) -> None:
        self._config, self._packing = config, defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def read(self, deployment: Deployment, offset: int) -> bytes:
        bundle, lone = self._path(deployment.revision), self._config.handler
        async with self._packing[deployment.revision]:
            if not bundle.exists():
                is_project = lone is not None and deployment.recipe.folder == str(lone.archive.folder)
                is_project |= deployment.recipe.handler == CHECKPOINT_HANDLER  # Its folder is the user's too.
                await asyncio.to_thread(_pack, deployment, bundle, self._config.settings, is_project)
        with bundle.open("rb") as file:
            return await asyncio.to_thread(os.pread, file.fileno(), _PART_BYTES, offset)

    def discard(self, revision: str) -> None:
        self._packing.pop(revision, None)
        self._path(revision).unlink(missing_ok=True)

    def _path(self, revision: str) -> Path:
        return self._config.scratch / f"{revision}.tar"


def _pack(deployment: Deployment, bundle: Path, settings: ServerSettings, is_project: bool) -> None:
    """A lone handler's folder may be a whole project, whose secrets and tools' folders stay behind."""
    recipe, size, max_bytes = deployment.recipe, 0, settings.max_unpacked_size
    try:
        members = list(_members(Path(recipe.folder), "model", is_project))
        if withheld := _withheld(deployment, [path for path, _ in members], settings, is_project):
            members = [(path, name) for path, name in members if path not in withheld]
            log.warning(
                "These may hold secrets, and are not sent to the nodes: %s. "
                "To send one, name it in the --extra-files of `torchkiln archive`.",
                ", ".join(str(path.relative_to(recipe.folder)) for path in sorted(withheld)),
            )
        for number, root in enumerate(recipe.import_paths):
            members += _members(Path(root), f"packages-{number}", is_project=False)
        members += [(path, f"outside/{key}/{path.name}") for key, path in outside_files(recipe.manifest).items()]
        with replacing(bundle) as file, tarfile.open(fileobj=file, mode="w", dereference=True) as archive:
            for path, name in members:
                if (size := size + path.stat().st_size) > max_bytes:
                    raise InvalidModel(f"{recipe.folder} holds more than max_unpacked_size, {max_bytes:,} bytes.")
                archive.add(path, name, recursive=False)
    except OSError as error:
        raise InvalidModel(f"The model's files cannot be packed: {error}") from None


def _withheld(deployment: Deployment, paths: Collection[Path], settings: ServerSettings, is_project: bool) -> set[Path]:
    """The server's own files, and a project's secrets, unless the model's settings name them."""
    recipe = deployment.recipe
    own = {path.resolve() for path in (*settings.private_files, LOG)}
    named = [*recipe.warmup, *filter(None, map(recipe.manifest["model"].get, FILE_KEYS))]
    files = {path for path in paths if path.is_file()} - {Path(recipe.folder, name) for name in named}
    return {path for path in files if path.resolve() in own or (is_project and is_secret(path))}


def _members(root: Path, prefix: str, is_project: bool) -> Iterator[tuple[Path, str]]:
    count = 0
    for folder, folders, names in os.walk(root, followlinks=True):
        if is_project:
            folders[:] = [each for each in folders if not is_tool_folder(Path(folder, each))]
        if (count := count + 1 + len(names)) > MAX_MEMBERS:
            raise InvalidModel(
                f"{root} holds more than {MAX_MEMBERS:,} files. Pack the model with `torchkiln archive`."
            )
        files = (path for name in names if (path := Path(folder, name)).is_file())
        yield from ((path, str(prefix / path.relative_to(root))) for path in (Path(folder), *files))
