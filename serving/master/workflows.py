"""Registers and removes workflows, each with its nodes as models."""

import asyncio
import contextlib
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..archives.store import ModelStore
from ..archives.workflows import WorkflowArchive, WorkflowStore
from ..config.server import ServerSettings
from ..config.workflow import WorkflowNotFound, node_model_name
from ..errors import Conflict, ServingError
from ..transport.records import Entry, Model, Workflow, WorkflowEntry
from .master import Master
from .preparing import prepare
from .scheduler import Scheduler

log = logging.getLogger("torchkiln.serve")


class Workflows:
    """Routers hear of a workflow only while all its nodes are registered."""

    def __init__(self, master: Master, scheduler: Scheduler, settings: ServerSettings, scratch: Path) -> None:
        self.registered: dict[str, Workflow] = {}
        self._master, self._scheduler, self._settings, self._scratch = master, scheduler, settings, scratch
        self._store, self._model_store = WorkflowStore(settings), ModelStore(settings)
        self._changing: set[str] = set()

    async def restore(self) -> None:
        """One that does not open stays in the state, as a model does."""
        for entry in self._master.saved_workflows.values():
            try:
                workflow, nodes = await asyncio.to_thread(self._open, entry, is_saved=True)
                self._add(workflow, nodes)
                self.registered[workflow.name] = workflow
            except ServingError as error:
                log.error("A workflow is left out. %s: %s", entry.shown_url, error)

    async def register(self, entry: WorkflowEntry) -> Workflow:
        master = self._master
        master.save()  # So that a refusal comes before the nodes are loaded.
        workflow, nodes = await asyncio.to_thread(self._open, entry, is_saved=False)
        self._add(workflow, nodes)
        with self._change_of(workflow.name):
            try:
                for node in nodes:
                    with _blaming(workflow.name, node.key[0]):
                        await self._scheduler.settled(node.key)
                if master.has_state_file:
                    await asyncio.to_thread(self._keep_downloads, workflow, nodes)
                master.save(workflows=master.saved_workflows | {workflow.name: workflow.entry})
            except ServingError:
                await self._remove(workflow, [nodes])
                raise
        self.registered[workflow.name] = workflow
        master.on_change()
        return workflow

    async def unregister(self, name: str) -> None:
        """Parents go before their children, so that a request that has begun finds each node that it still needs."""
        master, saved = self._master, self._master.saved_workflows
        with self._change_of(name):
            if name not in self.registered and name not in saved:
                raise WorkflowNotFound(f"Workflow not found: {name}")
            master.save(workflows={other: entry for other, entry in saved.items() if other != name})
            if workflow := self.registered.pop(name, None):
                names = ([node_model_name(name, node) for node in stage] for stage in workflow.spec.stages())
                await self._remove(workflow, [list(map(master.registry.find, stage)) for stage in names])

    @contextlib.contextmanager
    def _change_of(self, name: str) -> Iterator[None]:
        self._check_not_changing(name)
        self._changing.add(name)
        try:
            yield
        finally:
            self._changing.remove(name)

    def _check_not_changing(self, name: str) -> None:
        if name in self._changing:
            raise Conflict(f"Workflow {name} is still being registered or unregistered.")

    def _open(self, entry: WorkflowEntry, is_saved: bool) -> tuple[Workflow, list[Model]]:
        """It blocks."""
        scratch = Path(tempfile.mkdtemp(dir=self._scratch))
        try:
            archive = self._store.open(entry.url, scratch, entry.name, is_saved)
            entry, nodes = entry.model_copy(update={"name": archive.name}), []
            for node in archive.spec.nodes:
                with _blaming(archive.name, node_model_name(archive.name, node)):
                    nodes.append(self._open_node(archive, node, entry, scratch))
        except ServingError:
            shutil.rmtree(scratch)
            raise
        return Workflow(archive.name, entry, archive.spec, scratch, self._master.is_forgetful), nodes

    def _open_node(self, archive: WorkflowArchive, name: str, workflow: WorkflowEntry, scratch: Path) -> Model:
        node, own_scratch = archive.spec.nodes[name], Path(tempfile.mkdtemp(dir=scratch))
        entry = Entry(url=node.url or workflow.url, name=node_model_name(archive.name, name))
        saved = (each for each in workflow.nodes if (each.url, each.name) == (entry.url, entry.name))
        entry = next(saved, entry).model_copy()
        if node.url:
            source = self._model_store.open(node.url, own_scratch, False, entry.version)
        else:
            source = archive.function(name)
        # The specification's settings stay out of the entry, so that an edit of it holds from the next start on.
        asked = entry.model_copy(update={"settings": node.settings.for_model() | workflow.settings | entry.settings})
        deployment = prepare(source, asked, self._settings, 1, own_scratch if node.url else scratch)
        self._scheduler.check(deployment)
        entry.version = deployment.recipe.version
        return Model(entry, deployment, own_scratch, is_transient=self._master.is_forgetful, workflow=archive.name)

    def _add(self, workflow: Workflow, nodes: list[Model]) -> None:
        """All the nodes, or none."""
        master = self._master
        try:
            self._check_not_changing(workflow.name)
            if workflow.name in self.registered:
                raise Conflict(f"Workflow {workflow.name} is already registered.")
            for node in nodes:
                master.add(node)
        except Conflict:
            for node in filter(master.registry.holds, nodes):
                master.registry.remove(node)
            shutil.rmtree(workflow.scratch, ignore_errors=True)
            raise
        self._scheduler.deploy(*(node.deployment for node in nodes))
        master.on_change()

    def _keep_downloads(self, workflow: Workflow, nodes: list[Model]) -> None:
        self._store.keep(workflow.entry.url, workflow.name, workflow.scratch)
        for node in nodes:
            self._model_store.keep(node.entry.url, node.version, node.scratch)

    async def _remove(self, workflow: Workflow, stages: list[list[Model]]) -> None:
        for stage in stages:
            await asyncio.gather(*map(self._master.remove, stage))
        url = workflow.entry.url
        others = [name for name, entry in self._master.saved_workflows.items() if entry.url == url]
        self._store.forget(url, workflow.name, others)
        await asyncio.to_thread(shutil.rmtree, workflow.scratch, ignore_errors=True)


@contextlib.contextmanager
def _blaming(workflow: str, node: str) -> Iterator[None]:
    """With TorchServe's status, which is the same for every cause."""
    try:
        yield
    except ServingError as error:
        message = f"Workflow {workflow} has failed to register. Its node {node}: {error}"
        raise ServingError(message, 500, "WorkflowException") from None
