"""The models' files on a machine that cannot read the master's. master/bundling.py packs them."""

import asyncio
import dataclasses
import shutil
from pathlib import Path

from ..archives.manifest import outside_files
from ..archives.unpacking import unpack
from ..errors import ServingError
from ..transport.link import Link
from ..transport.messages import ReadBundle
from ..transport.records import Deployment


class BundleCache:
    """Without a folder, the server reads the master's files in place."""

    def __init__(self, folder: Path | None, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._unpacked: set[str] = set()

    def has(self, deployment: Deployment) -> bool:
        return not self._folder or deployment.revision in self._unpacked

    async def fetch(self, deployment: Deployment, master: Link) -> None:
        assert self._folder
        bundle = self._folder / f"{deployment.revision}.tar"
        try:
            with bundle.open("wb") as file:
                while data := (await master.call(ReadBundle(deployment.key, deployment.revision, file.tell()))).data:
                    await asyncio.to_thread(file.write, data)
            await asyncio.to_thread(unpack, bundle, self._folder / deployment.revision, self._max_bytes)
        except OSError as error:
            raise ServingError(f"{bundle} cannot be written: {error.strerror}") from None
        finally:
            bundle.unlink(missing_ok=True)
        self._unpacked.add(deployment.revision)

    def relocated(self, deployment: Deployment) -> Deployment:
        if not self._folder:
            return deployment
        root, recipe = self._folder / deployment.revision, deployment.recipe
        outside = {key: str(root / "outside" / key / path.name) for key, path in outside_files(recipe.manifest).items()}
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
