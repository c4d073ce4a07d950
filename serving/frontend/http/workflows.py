"""The routes of workflows, on the management address and on the inference address."""

import asyncio
import copy
from typing import Annotated, Any

from fastapi import Query, Request, Response

from ...config.server import ServerSettings
from ...config.workflow import WorkflowNotFound, node_model_name
from ...errors import ServingError
from ...routing.pending import PendingRequest
from ...routing.router import Router
from ...routing.workflow_run import WorkflowRun
from ...transport.records import Workflow
from ...transport.wire import CLIENT_LEFT, TOO_LATE, Part, Reply
from ..bodies import lenient_json
from ..descriptions import describe_workflow
from ..management import Page, WorkflowRegistration
from ..tokens import Tokens
from .app import PrettyJson, Routes
from .exchange import Exchange
from .management import ChangeRoutes, status_response, with_body
from .predictions import body_parts, submit


def workflow_routes(router: Router, tokens: Tokens | None, settings: ServerSettings, apis: list[str]) -> list[Routes]:
    groups: list[Routes] = []
    if "management" in apis:
        groups.append(_ManagementRoutes(router, tokens, settings.enable_model_api))
    if "inference" in apis:
        groups.append(_InferenceRoutes(router, tokens, int(settings.max_response_size)))
    return groups


class _ManagementRoutes(ChangeRoutes):
    def __init__(self, router: Router, tokens: Tokens | None, may_change_models: bool) -> None:
        super().__init__(router, tokens, may_change_models)
        self.add("GET", "/workflows", self.list_workflows)
        self.add("POST", "/workflows", self.register_workflow)
        self.add("GET", "/workflows/{name}", self.describe_workflow)
        self.add("DELETE", "/workflows/{name}", self.unregister_workflow)

    async def list_workflows(self, page: Annotated[Page, Query()]) -> Any:
        """List the workflows."""
        return self._management.list_workflows(page)

    async def describe_workflow(self, name: str) -> Any:
        """A workflow's settings and its dag."""
        return [describe_workflow(_find(self._router, name))]

    async def register_workflow(self, request: Request, given: Annotated[WorkflowRegistration, Query()]) -> PrettyJson:
        """Register a workflow with its nodes. Needs --enable-model-api. The parameters may also come as a JSON body."""
        self._check_model_api()
        return status_response(await self._management.register_workflow(await with_body(given, request)))

    async def unregister_workflow(self, name: str) -> PrettyJson:
        """Remove a workflow with its nodes, once they have answered what they hold. Needs --enable-model-api."""
        self._check_model_api()
        return status_response(await self._management.unregister_workflow(name))


class _InferenceRoutes(Routes):
    def __init__(self, router: Router, tokens: Tokens | None, max_bytes: int) -> None:
        super().__init__(tokens, "inference")
        self._router, self._max_bytes = router, max_bytes
        any_body: dict[str, Any] = {"requestBody": {"content": {"*/*": {}}}}
        self.add("POST PUT GET", "/wfpredict/{name}", self.run_workflow, openapi_extra=any_body)

    async def run_workflow(self, request: Request, name: str) -> Response:
        """Run the workflow on the body."""
        workflow, exchange = _find(self._router, name), request.scope["exchange"]
        for node, each in workflow.spec.nodes.items():
            if not each.parents:
                self._router.check_room(node_model_name(name, node), None)
        results = await self._run(workflow, exchange, body_parts(exchange, "predict", await request.body()))
        if len(results) > 1:
            return PrettyJson({node: lenient_json(reply.body) for node, reply in results.items()})
        (reply,) = results.values()
        return Response(reply.body, headers={"content-type": reply.headers.get("content-type", "application/json")})

    async def _run(self, workflow: Workflow, exchange: Exchange, parts: list[Part]) -> dict[str, Reply]:
        def submit_to_node(model: str, parts: list[Part]) -> PendingRequest:
            own = copy.copy(exchange)  # A model server tells its requests apart by their ids.
            own.id, own.spelled_headers = self._router.new_id(), request_id | exchange.spelled_headers
            return submit(self._router, own, model, None, "predict", parts)

        request_id = {} if "x-request-id" in exchange.headers else {"X-Request-ID": exchange.id}  # For the nodes' logs.
        milliseconds = exchange.headers.get("x-request-timeout-ms", "")  # `submit` refuses one that is no number.
        seconds = float(milliseconds) / 1000 if milliseconds.replace(".", "", 1).isdecimal() else None
        try:
            async with asyncio.timeout(seconds) as limit:
                exchange.on_close = lambda: None if limit.expired() else limit.reschedule(0)
                return await WorkflowRun(workflow, self._router, submit_to_node, self._max_bytes).results(parts)
        except TimeoutError:
            ending = CLIENT_LEFT if exchange.is_over else TOO_LATE
            raise ServingError(ending.body.decode(), ending.status) from None
        finally:
            exchange.on_close = None


def _find(router: Router, name: str) -> Workflow:
    if name not in router.master.workflows:
        raise WorkflowNotFound(f"Workflow not found: {name}")
    return router.master.workflows[name]
