"""A model's files on their way to a machine that cannot read the master's."""

import asyncio
import dataclasses
import os
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path

from ..archives.manifest import FILE_KEYS
from ..archives.unpacking import MOST_MEMBERS, unpack
from ..errors import InvalidModel
from ..model_server.deployment import Deployment


def pack_parcel(deployment: Deployment, parcel: Path, most_bytes: int, is_project: bool) -> None:
    """A lone handler's folder may be a whole project, whose hidden folders and virtual environments stay behind."""
    recipe, size = deployment.recipe, 0
    members = list(_members(Path(recipe.folder), "model", is_project))
    for number, root in enumerate(recipe.import_paths):
        members += _members(Path(root), f"packages-{number}", is_project=False)
    members += [(path, f"outside/{key}/{path.name}") for key, path in _outside_files(deployment).items()]
    try:
        with tarfile.open(parcel, "w", dereference=True) as archive:
            for path, name in members:
                if (size := size + path.stat().st_size) > most_bytes:
                    raise InvalidModel(f"{recipe.folder} holds more than max_unpacked_size, {most_bytes:,} bytes.")
                archive.add(path, name, recursive=False)
    except OSError as error:
        raise InvalidModel(f"The model's files cannot be packed: {error}") from None


def _members(root: Path, prefix: str, is_project: bool) -> Iterator[tuple[Path, str]]:
    count = 0
    for folder, folders, names in os.walk(root, followlinks=True):
        if is_project:
            kept = (each for each in folders if not each.startswith(".") and each != "__pycache__")
            folders[:] = [each for each in kept if not Path(folder, each, "pyvenv.cfg").exists()]
            names = [each for each in names if each != "key_file.json"]
        if (count := count + 1 + len(names)) > MOST_MEMBERS:
            raise InvalidModel(
                f"{root} holds more than {MOST_MEMBERS:,} files. Pack the model with `torchkiln archive`."
            )
        files = (path for name in names if (path := Path(folder, name)).is_file())
        yield from ((path, str(prefix / path.relative_to(root))) for path in (Path(folder), *files))


def _outside_files(deployment: Deployment) -> dict[str, Path]:
    """Those that the command line has named beside a lone handler."""
    model = deployment.recipe.manifest["model"]
    return {key: Path(model[key]) for key in FILE_KEYS if os.path.isabs(model.get(key, ""))}


def parcel_path(depot: Path, revision: str) -> Path:
    return depot / f"{revision}.tar"


class Depot:
    """Where a server keeps what has been shipped to it. Without a folder, it reads the master's files in place."""

    def __init__(self, folder: Path | None, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._unpacked: set[str] = set()

    def has(self, deployment: Deployment) -> bool:
        return not self._folder or deployment.revision in self._unpacked

    async def unpack(self, deployment: Deployment) -> None:
        assert self._folder
        parcel = parcel_path(self._folder, deployment.revision)
        try:
            await asyncio.to_thread(unpack, parcel, self._folder / deployment.revision, self._most_bytes)
        finally:
            parcel.unlink(missing_ok=True)
        self._unpacked.add(deployment.revision)

    def relocated(self, deployment: Deployment) -> Deployment:
        if not self._folder:
            return deployment
        root, recipe = self._folder / deployment.revision, deployment.recipe
        outside = {key: str(root / "outside" / key / path.name) for key, path in _outside_files(deployment).items()}
        recipe = dataclasses.replace(
            recipe,
            folder=str(root / "model"),
            manifest=recipe.manifest | {"model": recipe.manifest["model"] | outside},
            import_paths=[str(root / f"packages-{n}") for n in range(len(recipe.import_paths))],
        )
        return dataclasses.replace(deployment, recipe=recipe, working_folder=recipe.folder)

    def discard(self, deployment: Deployment) -> None:
        if self._folder:
            self._unpacked.discard(deployment.revision)
            shutil.rmtree(self._folder / deployment.revision, ignore_errors=True)
