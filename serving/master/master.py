"""Registers, scales and removes models."""

import asyncio
import contextlib
import dataclasses
import logging
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from ..archives.checkpoints import checkpoint_archive
from ..archives.store import ModelStore
from ..config.server import ServerSettings
from ..errors import Conflict, InvalidModel, ServingError, VersionNotFound
from ..transport.records import Entry, Key, Model, WorkflowEntry
from .preparing import prepare
from .registry import Registry
from .scheduler import Scheduler
from .startup import LoneHandler, earlier_operator_defaults, operator_defaults, startup_entries
from .state import StateFile

log = logging.getLogger("torchkiln.serve")

STATE_FILE = ".kiln-state.json"


class Master:
    """A change is saved before it is made, so that one that cannot be saved leaves everything as it was."""

    def __init__(self, settings: ServerSettings, scheduler: Scheduler, scratch: Path) -> None:
        self.registry = Registry()
        self.unopened: list[Entry] = []  # They stay in the state: their files may be back by the next start.
        self.saved_workflows: dict[str, WorkflowEntry] = {}  # Also those that did not open.
        self.on_change: Callable[[], None] = lambda: None
        self._scheduler = scheduler
        self._settings, self._scratch = settings, scratch
        self._store = ModelStore(settings)
        self._state_file: StateFile | None = None
        self._operator_defaults: dict[str, str] = {}
        self._draining: set[Key] = set()

    @property
    def has_state_file(self) -> bool:
        return self._state_file is not None

    @property
    def is_forgetful(self) -> bool:
        """Changes are not saved, though the operator has not passed --ncs."""
        return not (self._state_file or self._settings.no_config_snapshots)

    async def start(self, handler: LoneHandler | None) -> None:
        saved = self._read_state(handler)
        for source in self._settings.hf_models:
            self.add(self._open_checkpoint(source))
        if handler:
            self.add(self.open_lone(handler))
            self.unopened = [entry for entry in saved if entry.is_from_operator]  # For a start that names them.
            entries = [entry for entry in saved if not entry.is_from_operator]
        else:
            entries = startup_entries(self._settings, self._store, saved)
        await self._restore(entries, is_named=bool(self._settings.load_models) and not handler)
        self._choose_defaults()
        self._scheduler.deploy(*(model.deployment for model in self.registry))
        if entries or self._settings.enable_model_api:
            try:
                self.save()
            except ServingError as error:
                log.warning("The management API will refuse changes. %s", error)

    def resume(self, registry: Registry, unopened: list[Entry], handler: LoneHandler | None) -> None:
        """Where a master of the same command left off."""
        self.registry, self.unopened = registry, unopened
        self._read_state(handler)
        self._scheduler.deploy(*(model.deployment for model in registry))

    def _read_state(self, handler: LoneHandler | None) -> list[Entry]:
        """A lone handler has a state only for the models that clients register beside it."""
        settings = self._settings
        path = settings.state_file or (settings.model_store and settings.model_store / STATE_FILE)
        if not path or settings.no_config_snapshots or (handler and not settings.enable_model_api):
            return []
        self._state_file = StateFile(path)
        state = self._state_file.read()
        self._operator_defaults = earlier_operator_defaults(settings, state)
        self.saved_workflows = {entry.name: entry for entry in state.workflows if entry.name}
        return state.models

    async def _restore(self, entries: list[Entry], is_named: bool) -> None:
        """Raises if none of the named models opens, or if an older version would answer in the place of one."""
        errors, missed = [], set()
        for entry in entries:
            try:
                workers = self._default_workers(len(entries), False) if entry.is_from_operator else 0
                model = await self._open(entry, workers, among=entries)
                model.is_from_start = True
                self.add(model)
            except ServingError as error:
                errors.append(f"{entry.shown_url}: {error}")
                missed |= {entry.name} if entry.is_from_operator else set()
                if not isinstance(error, Conflict) and entry.version:
                    self.unopened.append(entry)
        named = {model.key[0] for model in self.registry if model.entry.is_from_operator}
        if is_named and missed and (not named or missed & (self.registry.defaults.keys() - named)):
            raise ServingError("\n".join(errors))
        for message in errors:
            log.error("A model is left out. %s", message)

    def _choose_defaults(self) -> None:
        """The later choice holds. The API's beats settings that are as they were, and changed settings beat it."""
        for name, version in operator_defaults(self._settings, (model.entry for model in self.registry)).items():
            self.registry.defaults[name] = chosen = self.registry.find(name, version)
            if self._operator_defaults.get(name) != version:
                self._operator_defaults[name] = version
                for entry in (*(model.entry for model in self.registry), *self.unopened):
                    if entry.name == name:
                        entry.is_default = entry is chosen.entry
        for model in self.registry:
            name, version = model.key
            if model.entry.is_default and self.registry.defaults[name] is not model:
                log.info("Version %s stays the default of %s, since it was chosen last.", version, name)
                self.registry.defaults[name] = model

    def open_lone(self, handler: LoneHandler, entry: Entry | None = None) -> Model:
        """It runs in the folder that the user is in. `entry` is that of an earlier load."""
        archive, name, workers = handler
        bounds = {"minWorkers": workers, "maxWorkers": workers}
        entry = entry or Entry(url=str(archive.folder), name=name, settings=bounds)
        deployment = prepare(archive, entry, self._settings, self._default_workers(1, True), self._scratch)
        deployment = dataclasses.replace(deployment, working_folder=str(Path.cwd()))
        is_transient = not self._settings.no_config_snapshots
        scratch = self._scratch / "packages"
        return Model(entry, deployment, scratch, is_from_start=True, is_transient=is_transient, is_lone=True)

    def _open_checkpoint(self, source: str) -> Model:
        """It is not saved: each start names its own."""
        settings, folder = self._settings, Path(tempfile.mkdtemp(dir=self._scratch))
        archive, entry = checkpoint_archive(source, settings.quantize, folder), Entry(url=source)
        workers = settings.default_workers_per_model or self._default_workers(1, True)
        deployment = prepare(archive, entry, settings, workers, folder)
        return Model(entry, deployment, folder, is_from_start=True, is_transient=True)

    async def register(self, entry: Entry, wait: bool) -> Model:
        self.save()  # So that a refusal comes before the model is loaded.
        model = await self._open(entry, default_workers=0)
        self.add(model)
        self._scheduler.deploy(model.deployment)
        self.on_change()
        try:
            if wait:
                await self._scheduler.settled(model.key)
            if self._state_file and self.registry.holds(model):
                await asyncio.to_thread(self._store.keep, entry.url, model.key[1], model.scratch)
            if not self.registry.holds(model):
                raise Conflict("Model version {1} of model {0} was unregistered while it loaded".format(*model.key))
            self.save(unopened=[old for old in self.unopened if (old.name, old.version) != model.key])
        except ServingError:
            if self.registry.holds(model):
                with contextlib.suppress(ServingError):  # Another change may have saved it meanwhile.
                    self.save({model.key: None})
                await self.remove(model)
            raise
        return model

    async def unregister(self, name: str, version: str | None) -> None:
        missing = [each for each in self.unopened if each.name == name and each.version == (version or each.version)]
        if missing and (version or name not in self.registry.defaults):
            return self.save(unopened=[each for each in self.unopened if each not in missing])
        model = self.registry.find(name, version)
        self.registry.check_removable(model)
        self.save({model.key: None})
        await self.remove(model)

    async def scale(self, name: str, version: str | None, min_workers: int, max_workers: int, wait: bool) -> None:
        model = self.registry.find(name, version)
        asked = model.entry.settings | {"minWorkers": min_workers, "maxWorkers": max_workers}
        self.save({model.key: model.entry.model_copy(update={"settings": asked})})
        settings = model.deployment.settings.with_workers(min_workers, max_workers)
        model.deployment = dataclasses.replace(model.deployment, settings=settings)
        self._scheduler.deploy(model.deployment)
        if wait:
            await self._scheduler.settled(model.key)

    async def set_default(self, name: str, version: str) -> None:
        """Requests go to the old version until the new one has a worker, and those that it holds are answered by it."""
        if version not in self.registry.versions.get(name, [version]):
            raise VersionNotFound(f"Model version {version} does not exist for model {name}")
        model = self.registry.find(name, version)
        if not self._scheduler.ready_workers(model.key):
            await self._scheduler.settled(model.key)
        model = self.registry.find(name, version)

        def marked(entry: Entry) -> Entry:
            return entry.model_copy(update={"is_default": entry is model.entry})

        unopened = [marked(entry) if entry.name == name else entry for entry in self.unopened]
        self.save({each.key: marked(each.entry) for each in self.registry.versions[name].values()}, unopened)
        self.registry.defaults[name] = model

    def _default_workers(self, models: int, is_lone_handler: bool) -> int:
        is_set = (
            not (is_lone_handler or self._settings.batch_op_scheduling) and self._settings.default_workers_per_model
        )
        return is_set or self._scheduler.default_workers(models, is_lone_handler)

    async def _open(self, entry: Entry, default_workers: int, among: list[Entry] | None = None) -> Model:
        """`among` are the entries of a start, of which this is one."""
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))

        def open_model() -> Model:
            try:
                archive = self._store.open(entry.url, scratch, entry.is_from_operator, entry.version)
                deployment = prepare(archive, entry, self._settings, default_workers, scratch)
                name, version = deployment.key
                rivals = (other for other in among or () if other is not entry and other.url == entry.url)
                if entry.version not in (None, version) and any((a.name, a.version) == (name, version) for a in rivals):
                    raise InvalidModel(
                        f"The archive of version {entry.version} has been replaced by version {version}."
                    )
                self._scheduler.check(deployment)
            except ServingError:
                shutil.rmtree(scratch)
                raise
            entry.name, entry.version = deployment.key
            entry.is_renamed = entry.name != archive.entry("modelName")
            return Model(entry, deployment, scratch, is_transient=self.is_forgetful)

        return await asyncio.to_thread(open_model)

    def add(self, model: Model) -> None:
        try:
            if model.key in self._draining:
                raise Conflict("Model version {1} of model {0} is still being unregistered".format(*model.key))
            self.registry.add(model)
        except Conflict:
            shutil.rmtree(model.scratch, ignore_errors=True)
            raise

    async def remove(self, model: Model) -> None:
        self.registry.remove(model)
        self.on_change()
        self._draining.add(model.key)
        await self._scheduler.remove(model.key)
        self._draining.remove(model.key)
        versions_left = {other.key[1] for other in self.registry if other.entry.url == model.entry.url}
        self._store.forget(model.entry.url, model.key[1], versions_left)
        await asyncio.to_thread(shutil.rmtree, model.scratch, ignore_errors=True)

    def save(
        self,
        changes: Mapping[Key, Entry | None] | None = None,
        unopened: list[Entry] | None = None,
        workflows: dict[str, WorkflowEntry] | None = None,
    ) -> None:
        """Stores the state with these entries in place, and then adopts them. None leaves a model out."""
        changes, unopened = changes or {}, self.unopened if unopened is None else unopened
        workflows = self.saved_workflows if workflows is None else workflows
        if self._state_file:
            entries: defaultdict[str | None, list[Entry]] = defaultdict(list)  # By workflow.
            for model in self.registry:
                if not model.is_transient and (entry := changes.get(model.key, model.entry)):
                    entries[model.workflow].append(entry)
            saved = [each.model_copy(update={"nodes": entries[name] or each.nodes}) for name, each in workflows.items()]
            self._state_file.write([*entries[None], *unopened], self._operator_defaults, saved)
        self.unopened, self.saved_workflows = unopened, workflows
        for model in self.registry:
            model.entry = changes.get(model.key) or model.entry
        self.on_change()
