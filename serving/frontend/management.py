"""The management API's operations and their answers, for both transports."""

import asyncio
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..config.model import Workers
from ..config.spelling import meant, plain
from ..errors import BadRequest, ServingError
from ..routing.router import Router
from ..transport.messages import (
    DrainServer,
    RegisterModel,
    RegisterWorkflow,
    ScaleModel,
    SetDefault,
    UnregisterModel,
    UnregisterWorkflow,
)
from ..transport.records import Entry, Model, Workflow, WorkflowEntry
from ..transport.wire import Request
from .bodies import lenient_json
from .descriptions import describe_cluster, describe_model

_PAGE = 100
_LIKENESS = 0.8


class Answer(NamedTuple):
    status: int
    text: str


class _Parameters(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Of repeated parameters the last counts. An empty one is as if it were not there."""
        listed = {key: value if isinstance(value, list) else [value] for key, value in given.items()}
        return cls._spelled({key: each for key, values in listed.items() for each in values if each != ""})

    @classmethod
    def _spelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given


class _Change(_Parameters):
    """Unknown parameters are ignored, as in TorchServe. But with `min_workers=4`, that would scale to one worker."""

    @classmethod
    def _spelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        spelled = {plain(name): name for name in cls.model_fields}
        for key in given:
            if plain(key) not in spelled and (guess := meant(key, cls.model_fields, _LIKENESS)):
                raise ValueError(f"There is no parameter {key}. Did you mean {guess}?")
        return {spelled.get(plain(key), key): value for key, value in given.items()}


class Registration(_Change):
    url: str = Field("", description="An archive in the model store, or a URL that `allowed_urls` permits.")
    model_name: str | None = Field(None, description="In place of the manifest's.")
    handler: str | None = Field(None, description="In place of the manifest's.")
    batch_size: int | None = None
    max_batch_delay: int | None = None
    response_timeout: int | None = None
    startup_timeout: int | None = None
    initial_workers: Workers = 0
    synchronous: bool = Field(True, description="Answer once the workers are ready.")
    s3_sse_kms: bool = Field(False, description="Not supported.")


class WorkflowRegistration(_Change):
    url: str = Field("", description="An archive in the workflow store, or a URL that `allowed_urls` permits.")
    workflow_name: str | None = Field(None, description="In place of the manifest's.")
    response_timeout: int | None = None
    startup_timeout: int | None = None
    s3_sse_kms: bool = Field(False, description="Not supported.")


class Scaling(_Change):
    model_version: str | None = None
    min_worker: Workers = 1
    max_worker: Workers | None = Field(None, description="Workers are added up to this number when requests wait.")
    synchronous: bool = Field(False, description="Answer once the workers are ready.")


class Page(_Parameters):
    limit: int = _PAGE
    next_page_token: int = 0


class Describing(_Parameters):
    customized: bool = Field(False, description="Also ask the handler's `describe_handle`.")


class Draining(_Change):
    drained: bool = True
    synchronous: bool = Field(False, description="Answer once the server has no instance left.")


class Management:
    def __init__(self, router: Router) -> None:
        self._router, self._master = router, router.master

    def list_models(self, page: Page) -> dict[str, Any]:
        models = sorted(self._router.registry.defaults.items())
        return _paged("models", [{"modelName": name, "modelUrl": each.entry.shown_url} for name, each in models], page)

    def list_workflows(self, page: Page) -> dict[str, Any]:
        workflows = sorted(self._master.workflows.items())
        listed = [{"workflowName": name, "workflowUrl": each.entry.shown_url} for name, each in workflows]
        return _paged("workflows", listed, page)

    async def describe(self, name: str, version: str | None, customized: bool) -> list[dict[str, Any]]:
        registry = self._router.registry
        model = registry.find(name, None if version == "all" else version)
        if version == "all":
            models = registry.versions[name].values()
            return await asyncio.gather(*(describe_model(self._router, each) for each in models))
        description = await describe_model(self._router, model)
        if customized:
            request = Request(self._router.new_id(), "describe", {"describe": "True"}, [])
            with self._router.submit(name, model.version, request) as pending:
                reply = await pending.next_reply()
            if reply.is_error:
                raise ServingError(reply.body.decode(), reply.status)
            description["customizedMetadata"] = lenient_json(reply.body)
        return [description]

    async def register(self, given: Registration) -> Answer:
        settings = {
            "batchSize": given.batch_size,
            "maxBatchDelay": given.max_batch_delay,
            "responseTimeout": given.response_timeout,
            "startupTimeout": given.startup_timeout,
            "minWorkers": given.initial_workers or None,
        }
        entry = Entry(url=_url(given), name=given.model_name, handler=given.handler, settings=_given(settings))
        model = await self._master.call(RegisterModel(entry, given.synchronous))
        workers = model.deployment.settings.min_workers
        if workers and not given.synchronous:
            return _answer(202, "Processing worker updates...", model)
        text = 'Model "{}" Version: {} registered with {} initial workers'.format(*model.key, workers)
        return _answer(200, text if workers else f"{text}. Use scale workers API to add workers for the model.", model)

    async def unregister(self, name: str, version: str | None) -> Answer:
        model = self._known(name, version)
        await self._master.call(UnregisterModel(name, version))
        return _answer(200, f'Model "{name}" unregistered', model)

    async def register_workflow(self, given: WorkflowRegistration) -> Answer:
        settings = _given({"responseTimeout": given.response_timeout, "startupTimeout": given.startup_timeout})
        entry = WorkflowEntry(url=_url(given), name=given.workflow_name, settings=settings)
        workflow = await self._master.call(RegisterWorkflow(entry))
        return _answer(200, f"Workflow {workflow.name} has been registered and scaled successfully.", workflow)

    async def unregister_workflow(self, name: str) -> Answer:
        await self._master.call(UnregisterWorkflow(name))
        return Answer(200, f'Workflow "{name}" unregistered')

    async def scale(self, name: str, version: str | None, given: Scaling) -> Answer:
        max_worker = given.min_worker if given.max_worker is None else given.max_worker
        if max_worker < given.min_worker:
            raise BadRequest("max_worker cannot be less than min_worker.")
        await self._master.call(ScaleModel(name, version, given.min_worker, max_worker, given.synchronous))
        model = self._known(name, version)
        if not given.synchronous:
            return _answer(202, "Processing worker updates...", model)
        suffix = f", version: {version}" if version else ""
        return _answer(200, f"Workers scaled to {given.min_worker} for model: {name}{suffix}", model)

    async def set_default(self, name: str, version: str) -> Answer:
        await self._master.call(SetDefault(name, version))
        text = f'Default version successfully updated for model "{name}" to "{version}"'
        return _answer(200, text, self._known(name, version))

    async def status(self) -> dict[str, Any]:
        return await describe_cluster(self._router)

    async def drain(self, server: str, given: Draining) -> Answer:
        await self._master.call(DrainServer(server, given.drained, given.synchronous))
        if not given.drained:
            return Answer(200, f"{server} takes instances again")
        return Answer(200, f"{server} is drained") if given.synchronous else Answer(202, f"Draining {server}...")

    def _known(self, name: str, version: str | None) -> Model | None:
        registry = self._router.registry
        return registry.versions.get(name, {}).get(version) if version else registry.defaults.get(name)


def _url(given: Registration | WorkflowRegistration) -> str:
    if not given.url.strip():
        raise BadRequest("Parameter url is required.")
    if given.s3_sse_kms:
        raise BadRequest("s3_sse_kms is not supported. Use a presigned URL.")
    return given.url.strip()


def _given(settings: dict[str, int | None]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value not in (None, -1)}


def _paged(name: str, items: list[dict[str, str]], page: Page) -> dict[str, Any]:
    start = max(page.next_page_token, 0)
    end = start + (page.limit if 0 < page.limit <= _PAGE else _PAGE)
    return ({"nextPageToken": str(end)} if end <= len(items) else {}) | {name: items[start:end]}


def _answer(status: int, text: str, subject: Model | Workflow | None) -> Answer:
    if subject is not None and subject.is_transient:
        text += f" (until a restart: this {type(subject).__name__.lower()} has no state file)"
    return Answer(status, text)
