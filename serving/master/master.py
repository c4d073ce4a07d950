"""Registers, scales and removes models."""

import asyncio
import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from ..archives.store import ModelStore
from ..config.server import ServerSettings
from ..errors import Conflict, ServingError, VersionNotFound
from ..model_server.deployment import Deployment, Key
from .preparing import prepare
from .registry import Model, Registry
from .startup import LoneHandler, is_configured_default, startup_entries
from .state import Entry, read_state, write_state

log = logging.getLogger("torchkiln.serve")

STATE_FILE = ".kiln-state.json"


class Workforce(Protocol):
    """One model server, or a cluster's."""

    def default_workers(self, models: int, is_lone_handler: bool) -> int: ...
    def check(self, deployment: Deployment) -> None: ...
    def deploy(self, *deployments: Deployment) -> None: ...
    def readiness(self, key: Key) -> tuple[int, str | None]: ...
    async def settled(self, key: Key) -> None: ...
    async def remove(self, key: Key, drain_seconds: float) -> None: ...


class Master:
    def __init__(self, settings: ServerSettings, workforce: Workforce, scratch: Path) -> None:
        self.registry = Registry()
        self.unopened: list[Entry] = []  # They stay in the state: their files may be back by the next start.
        self.on_change: Callable[[], None] = lambda: None
        self._workforce = workforce
        self._settings, self._scratch = settings, scratch
        self._store = ModelStore(settings)
        usual = settings.model_store and settings.model_store / STATE_FILE
        self._state_file = None if settings.no_config_snapshots else settings.state_file or usual
        self._draining: set[Key] = set()

    async def start(self, handler: LoneHandler | None) -> None:
        await (self._start_with(handler) if handler else self._start_from_store())

    def resume(self, registry: Registry, unopened: list[Entry], handler: LoneHandler | None) -> None:
        """Where a master of the same command left off."""
        self.registry, self.unopened = registry, unopened
        self._state_file = None if handler else self._state_file
        self._workforce.deploy(*(model.deployment for model in registry))

    async def _start_from_store(self) -> None:
        """Raises if there are models to load and none of them opens."""
        saved = read_state(self._state_file) if self._state_file else []
        entries = startup_entries(self._settings, self._store, saved)
        errors = []
        for entry in entries:
            try:
                workers = self._default_workers(len(entries), False) if entry.is_from_operator else 0
                model = await self._open(entry, workers, is_restored=True)
                model.is_from_start = True
                self._add(model)
            except ServingError as error:
                errors.append(f"{entry.url}: {error}")
                if not isinstance(error, Conflict) and entry.version:
                    self.unopened.append(entry)
        if errors and not self.registry.defaults and self._settings.load_models:
            raise ServingError("\n".join(errors))
        for message in errors:
            log.error("A model is left out. %s", message)
        for model in sorted(self.registry, key=lambda model: model.entry.is_default):
            if model.entry.is_default or is_configured_default(self._settings, *model.key):
                self.registry.defaults[model.key[0]] = model
        self._workforce.deploy(*(model.deployment for model in self.registry))
        if entries:
            self._save()

    async def _start_with(self, handler: LoneHandler) -> None:
        """It runs in the folder that the user is in, and its model is not saved."""
        archive, name, workers = handler
        entry = Entry(url=str(archive.folder), name=name, settings={"minWorkers": workers, "maxWorkers": workers})
        deployment = prepare(archive, entry, self._settings, self._default_workers(1, True), self._scratch)
        deployment = dataclasses.replace(deployment, working_folder=str(Path.cwd()))
        self._state_file = None
        self._add(Model(entry, deployment, self._scratch / "packages", is_from_start=True))
        self._workforce.deploy(deployment)

    async def register(self, entry: Entry, wait: bool) -> Model:
        model = await self._open(entry, default_workers=0, is_restored=False)
        self._add(model)
        self._workforce.deploy(model.deployment)
        self.on_change()
        try:
            if wait:
                await self._workforce.settled(model.key)
        except ServingError:
            await self._remove(model)
            raise
        self.unopened = [old for old in self.unopened if (old.name, old.version) != model.key]
        self._save()
        return model

    async def unregister(self, name: str, version: str | None) -> None:
        missing = [each for each in self.unopened if each.name == name and each.version == (version or each.version)]
        if missing and (version or name not in self.registry.defaults):
            self.unopened = [each for each in self.unopened if each not in missing]
            return self._save()
        model = self.registry.find(name, version)
        self.registry.check_removable(model)
        await self._remove(model)

    async def scale(self, name: str, version: str | None, least: int, most: int, wait: bool) -> None:
        model = self.registry.find(name, version)
        model.entry.settings |= {"minWorkers": least, "maxWorkers": most}
        settings = model.deployment.settings.with_workers(least, most)
        model.deployment = dataclasses.replace(model.deployment, settings=settings)
        self._workforce.deploy(model.deployment)
        self._save()
        if wait:
            await self._workforce.settled(model.key)

    async def set_default(self, name: str, version: str) -> None:
        """Requests go to the old version until the new one has a worker, and those that it holds are answered by it."""
        if version not in self.registry.versions.get(name, [version]):
            raise VersionNotFound(f"Model version {version} does not exist for model {name}")
        model = self.registry.find(name, version)
        if not self._workforce.readiness(model.key)[0]:
            await self._workforce.settled(model.key)
        self.registry.defaults[name] = model = self.registry.find(name, version)
        for each in self.registry.versions[name].values():
            each.entry.is_default = each is model
        self._save()

    def _default_workers(self, models: int, is_lone_handler: bool) -> int:
        is_set = (
            not (is_lone_handler or self._settings.batch_op_scheduling) and self._settings.default_workers_per_model
        )
        return is_set or self._workforce.default_workers(models, is_lone_handler)

    async def _open(self, entry: Entry, default_workers: int, is_restored: bool) -> Model:
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))

        def open_model() -> Model:
            try:
                archive = self._store.open(entry.url, scratch, entry.is_from_operator, is_restored)
                deployment = prepare(archive, entry, self._settings, default_workers, scratch)
                self._workforce.check(deployment)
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
        await self._workforce.remove(model.key, self._settings.unregister_model_timeout)
        self._draining.remove(model.key)
        if all(other.entry.url != model.entry.url for other in self.registry):
            self._store.forget(model.entry.url)
        await asyncio.to_thread(shutil.rmtree, model.scratch, ignore_errors=True)

    def _save(self) -> None:
        self.on_change()
        if self._state_file:
            write_state(self._state_file, [model.entry for model in self.registry] + self.unopened)
