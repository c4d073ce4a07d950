"""Registers, scales and removes models."""

import asyncio
import dataclasses
import logging
import shutil
import tempfile
from pathlib import Path

from ..archives.manifest import Archive
from ..archives.store import ModelStore
from ..config.server import ServerSettings
from ..errors import Conflict, ServingError, VersionNotFound
from ..model_server.deployment import Key
from ..model_server.server import ModelServer
from .preparing import prepare
from .registry import Model, Registry
from .startup import is_configured_default, startup_entries
from .state import Entry, read_state, write_state

log = logging.getLogger("torchkiln.serve")

STATE_FILE = ".kiln-state.json"


class Master:
    def __init__(self, settings: ServerSettings, server: ModelServer, scratch: Path) -> None:
        self.registry = Registry()
        self.server = server
        self._settings, self._scratch = settings, scratch
        self._store = ModelStore(settings)
        usual = settings.model_store and settings.model_store / STATE_FILE
        self._state_file = None if settings.no_config_snapshots else settings.state_file or usual
        self._unopened: list[Entry] = []  # They stay in the state: their files may be back by the next start.
        self._draining: set[Key] = set()

    async def start(self) -> None:
        """Raises if there are models to load and none of them opens."""
        saved = read_state(self._state_file) if self._state_file else []
        entries = startup_entries(self._settings, self._store, saved)
        errors = []
        for entry in entries:
            try:
                workers = self._default_workers(len(entries)) if entry.is_from_operator else 0
                model = await self._open(entry, workers, is_restored=True)
                model.is_from_start = True
                self._add(model)
            except ServingError as error:
                errors.append(f"{entry.url}: {error}")
                if not isinstance(error, Conflict) and entry.version:
                    self._unopened.append(entry)
        if errors and not self.registry.defaults and self._settings.load_models:
            raise ServingError("\n".join(errors))
        for message in errors:
            log.error("A model is left out. %s", message)
        for model in sorted(self.registry, key=lambda model: model.entry.is_default):
            if model.entry.is_default or is_configured_default(self._settings, *model.key):
                self.registry.defaults[model.key[0]] = model
        self.server.deploy(*(model.deployment for model in self.registry))
        if entries:
            self._save()

    async def start_with(self, archive: Archive, entry: Entry, workers: int | None) -> None:
        """A lone handler. It runs in the folder that the user is in, and its model is not saved."""
        default = self._default_workers(1) if self._settings.batch_op_scheduling else 1
        entry.settings |= {"minWorkers": workers, "maxWorkers": workers}
        deployment = prepare(archive, entry, self._settings, default, self._scratch)
        deployment = dataclasses.replace(deployment, working_folder=str(Path.cwd()))
        self._state_file = None
        self._add(Model(entry, deployment, self._scratch / "packages", is_from_start=True))
        self.server.deploy(deployment)

    async def register(self, entry: Entry, wait: bool) -> Model:
        model = await self._open(entry, default_workers=0, is_restored=False)
        self._add(model)
        self.server.deploy(model.deployment)
        try:
            if wait:
                await self.server.settled(model.key)
        except ServingError:
            await self._remove(model)
            raise
        self._unopened = [old for old in self._unopened if (old.name, old.version) != model.key]
        self._save()
        return model

    async def unregister(self, name: str, version: str | None) -> None:
        missing = [each for each in self._unopened if each.name == name and each.version == (version or each.version)]
        if missing and (version or name not in self.registry.defaults):
            self._unopened = [each for each in self._unopened if each not in missing]
            return self._save()
        model = self.registry.find(name, version)
        self.registry.check_removable(model)
        await self._remove(model)

    async def scale(self, name: str, version: str | None, least: int, most: int, wait: bool) -> None:
        model = self.registry.find(name, version)
        model.entry.settings |= {"minWorkers": least, "maxWorkers": most}
        settings = model.deployment.settings.model_copy(update={"min_workers": least, "max_workers": most})
        model.deployment = dataclasses.replace(model.deployment, settings=settings)
        self.server.deploy(model.deployment)
        self._save()
        if wait:
            await self.server.settled(model.key)

    async def set_default(self, name: str, version: str) -> None:
        """Requests go to the old version until the new one has a worker, and those that it holds are answered by it."""
        if version not in self.registry.versions.get(name, [version]):
            raise VersionNotFound(f"Model version {version} does not exist for model {name}")
        model = self.registry.find(name, version)
        if not self.server.ready_workers(model.key):
            await self.server.settled(model.key)
        self.registry.defaults[name] = model = self.registry.find(name, version)
        for each in self.registry.versions[name].values():
            each.entry.is_default = each is model
        self._save()

    def is_ready(self, model: Model) -> bool:
        """Further workers that are loading do not count against it, but one that cannot load does."""
        ready, least = self.server.ready_workers(model.key), model.deployment.settings.min_workers
        return ready >= least or (ready > 0 and not self.server.status(model.key).load_error)

    def is_healthy(self) -> bool:
        return all(map(self.is_ready, self.registry.defaults.values()))

    def _default_workers(self, models: int) -> int:
        cores = self.server.division.most_threads
        if self._settings.batch_op_scheduling:
            return max(1, cores // models)
        return self._settings.default_workers_per_model or self.server.topology.gpus or cores

    async def _open(self, entry: Entry, default_workers: int, is_restored: bool) -> Model:
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))

        def open_model() -> Model:
            try:
                archive = self._store.open(entry.url, scratch, entry.is_from_operator, is_restored)
                deployment = prepare(archive, entry, self._settings, default_workers, scratch)
                self.server.gpus_for(deployment)
            except ServingError:
                shutil.rmtree(scratch)
                raise
            entry.name, entry.version = deployment.key
            entry.is_renamed = entry.name != archive.entry("modelName")
            return Model(entry, deployment, scratch)

        return await asyncio.to_thread(open_model)

    def _add(self, model: Model) -> None:
        try:
            if model.key in self._draining:
                raise Conflict("Model version {1} of model {0} is still being unregistered".format(*model.key))
            self.registry.add(model)
        except Conflict:
            shutil.rmtree(model.scratch, ignore_errors=True)
            raise

    async def _remove(self, model: Model) -> None:
        if not self.registry.holds(model):
            return
        self.registry.remove(model)
        self._save()
        self._draining.add(model.key)
        await self.server.remove(model.key, self._settings.unregister_model_timeout)
        self._draining.remove(model.key)
        if all(other.entry.url != model.entry.url for other in self.registry):
            self._store.forget(model.entry.url)
        await asyncio.to_thread(shutil.rmtree, model.scratch, ignore_errors=True)

    def _save(self) -> None:
        if self._state_file:
            write_state(self._state_file, [model.entry for model in self.registry] + self._unopened)
