"""`--reload`: loads an edited handler beside the one that serves, which gives way once the new one is ready."""

import asyncio
import dataclasses
import logging
from pathlib import Path

from ..archives.edits import EditWatcher
from ..archives.manifest import reopened
from ..errors import ServingError
from ..transport.records import Key, Model
from .fleet import ClusterConfig
from .master import Master
from .scheduler import Scheduler

log = logging.getLogger("torchkiln.serve")

_HANDOVER_SECONDS = 0.5  # For every router to hear of the new one, before the old one takes no more requests.


class Reloader:
    def __init__(self, master: Master, scheduler: Scheduler, config: ClusterConfig) -> None:
        """Make it before the handler is first opened, or an edit in between would be missed."""
        assert config.handler
        self._master, self._scheduler, self._handler = master, scheduler, config.handler
        self._watcher = EditWatcher(config.handler.archive, config.scratch)
        self._generation = 0
        self._tasks = asyncio.TaskGroup()

    async def run(self, is_taking_over: bool) -> None:
        """A master that takes over reloads at once, since nobody has watched the files meanwhile."""
        async with self._tasks:
            edited = await self._reload() if is_taking_over else []
            while True:
                edited = edited or await self._watcher.next_edit(is_loading=False)
                log.info("Reloading, since %s changed.", ", ".join(path.name for path in edited))
                edited = await self._reload()

    async def _reload(self) -> list[Path]:
        """Returns the files that were edited meanwhile. An edit ends a load, which may be one that hangs."""
        if not (old := self._serving()):
            log.warning("The handler has been unregistered, so it is not reloaded.")
            return []
        try:
            new = await asyncio.to_thread(self._open, old)
        except ServingError as error:
            log.error("The edit cannot be loaded, so %s stays as it was. %s", old.key[0], error)
            return []
        settings = new.deployment.settings  # Even a model that may have no worker must show that it loads.
        trial = settings.with_workers(max(settings.min_workers, 1), max(settings.max_workers, 1))
        self._scheduler.deploy(dataclasses.replace(new.deployment, settings=trial))
        entry, load = old.entry, self._tasks.create_task(self._loads(new.key))
        edit = self._tasks.create_task(self._watcher.next_edit(is_loading=True))
        await asyncio.wait([load, edit], return_when=asyncio.FIRST_COMPLETED)
        if edit.done():
            load.cancel()
            self._tasks.create_task(self._scheduler.remove(new.key))
            return edit.result()
        edit.cancel()
        if not load.result():
            log.error("The edit cannot be loaded, so %s stays as it was.", old.key[0])
        if load.result() and self._master.registry.holds(old):
            self._hand_over(old, new, was_scaled=old.entry.settings != entry.settings)
        else:
            self._tasks.create_task(self._scheduler.remove(new.key))
        return await self._watcher.take_in_load()

    def _serving(self) -> Model | None:
        return next((model for model in self._master.registry if model.is_lone), None)

    def _open(self, old: Model) -> Model:
        """It blocks."""
        new = self._master.open_lone(self._handler._replace(archive=reopened(self._handler.archive)), old.entry)
        self._scheduler.check(new.deployment)
        self._generation = max(self._generation, old.deployment.generation) + 1
        new.deployment = dataclasses.replace(new.deployment, generation=self._generation)
        return new

    async def _loads(self, key: Key) -> bool:
        try:
            await self._scheduler.settled(key)
        except ServingError:  # It is in the log already.
            return False
        return True

    def _hand_over(self, old: Model, new: Model, was_scaled: bool) -> None:
        if was_scaled:
            workers = old.deployment.settings.min_workers, old.deployment.settings.max_workers
            settings = new.deployment.settings.with_workers(*workers)
            new.deployment = dataclasses.replace(new.deployment, settings=settings)
        new.entry = old.entry
        self._master.registry.replace(old, new)
        self._scheduler.deploy(new.deployment)
        self._master.on_change()
        self._tasks.create_task(self._retire(old))
        log.info("Reloaded %s.", new.key[0])

    async def _retire(self, old: Model) -> None:
        await asyncio.sleep(_HANDOVER_SECONDS)
        await self._scheduler.remove(old.key)
