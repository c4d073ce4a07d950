"""The routes of the management address and of the metrics address."""

import re
from typing import Annotated, Any, cast

from fastapi import Query, Request, Response
from fastapi.routing import APIRoute
from pydantic.alias_generators import to_snake
from starlette.types import Receive, Scope, Send

from ...errors import BadRequest, MethodNotAllowed
from ...routing.router import Router
from ...transport.messages import GetMetrics, ShareKeys
from ..bodies import Parameters, lenient_json, validated
from ..management import Answer, Describing, Draining, Management, Page, Registration, Scaling
from ..metadata import is_model_ready
from ..tokens import Role, Tokens
from .app import NOT_ALLOWED, PrettyJson, Routes, Version


class _WithoutEmpty(APIRoute):
    """An empty parameter would hide an earlier one of its name."""

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["query_string"] = re.sub(rb"(?:^|&)[^&=]*=?(?=&|$)", b"", scope["query_string"])
        await super().handle(scope, receive, send)


class ChangeRoutes(Routes):
    """Of the management address, where some need --enable-model-api."""

    def __init__(self, router: Router, tokens: Tokens | None, may_change_models: bool) -> None:
        super().__init__(tokens, "management")
        self.route_class = _WithoutEmpty
        self._router, self._management, self._may_change_models = router, Management(router), may_change_models

    def _check_model_api(self) -> None:
        if not self._may_change_models:
            raise MethodNotAllowed(NOT_ALLOWED)


class ManagementRoutes(ChangeRoutes):
    def __init__(self, router: Router, tokens: Tokens | None, may_change_models: bool) -> None:
        super().__init__(router, tokens, may_change_models)
        model = "/models/{name}[/{version}]"
        self.add("GET", "/models", self.list_models)
        self.add("POST", "/models", self.register)
        self.add("GET", model, self.describe)
        self.add("PUT", model, self.scale)
        self.add("DELETE", model, self.unregister)
        self.add("PUT", "/models/{name}/{version}/set-default", self.set_default)
        self.add("GET", "/v1/models/{name}", self.describe_for_kserve)
        self.add("GET", "/status", self.status)
        self.add("PUT", "/servers/{name}", self.drain)

    async def list_models(self, page: Annotated[Page, Query()]) -> Any:
        """List the models."""
        return self._management.list_models(page)

    async def describe(self, name: str, version: Version, given: Annotated[Describing, Query()]) -> PrettyJson:
        """A model's settings, workers and queue. The version may be `all`."""
        return PrettyJson(await self._management.describe(name, version, given.customized))

    async def describe_for_kserve(self, name: str) -> Any:
        """Whether a model is ready, in the form of KServe's first protocol."""
        return {"name": name, "ready": is_model_ready(self._router, name, None)}

    async def register(self, request: Request, given: Annotated[Registration, Query()]) -> PrettyJson:
        """Register a model. Needs --enable-model-api. The parameters may also come as a JSON body."""
        self._check_model_api()
        return status_response(await self._management.register(await with_body(given, request)))

    async def unregister(self, name: str, version: Version) -> PrettyJson:
        """Remove a version, once it has answered what it holds. Needs --enable-model-api."""
        self._check_model_api()
        return status_response(await self._management.unregister(name, version))

    async def scale(self, name: str, version: Version, given: Annotated[Scaling, Query()]) -> PrettyJson:
        """Set the number of workers."""
        return status_response(await self._management.scale(name, version or given.model_version, given))

    async def set_default(self, name: str, version: str) -> PrettyJson:
        """Choose the version for requests that name none."""
        return status_response(await self._management.set_default(name, version))

    async def status(self) -> PrettyJson:
        """The servers, their devices and instances, and the models' latencies and backups."""
        return PrettyJson(await self._management.status())

    async def drain(self, name: str, given: Annotated[Draining, Query()]) -> PrettyJson:
        """Move a server's instances elsewhere, or let it have instances again."""
        return status_response(await self._management.drain(name, given))


def token_routes(router: Router, tokens: Tokens) -> Routes:
    async def renew_token(role: Annotated[str, Query(alias="type")] = "") -> Any:
        """Replace the key of `type=inference` or `type=management`. Needs the API key."""
        if role not in ("inference", "management"):
            raise BadRequest("Parameter type must be inference or management.")
        await router.master.call(ShareKeys(keys := tokens.renewed(cast(Role, role))))
        tokens.adopt(keys)
        return tokens.describe(keys, role)

    (routes := Routes(tokens, "API")).add("GET", "/token", renew_token)
    return routes


def metrics_routes(router: Router, gathers: bool) -> Routes:
    """One router `gathers` what other processes keep, or that would count several times."""

    async def report_metrics(names: Annotated[list[str] | None, Query(alias="name[]")] = None) -> Response:
        """The metrics for Prometheus, or only those that are named."""
        answers = await router.ask_servers(GetMetrics()) if gathers else {}
        page = router.metrics.render(names or [], {server: each.families for server, each in answers.items()})
        return Response(page, media_type="text/plain; version=0.0.4; charset=utf-8")

    (routes := Routes(None, "management")).add("GET", "/metrics", report_metrics)
    return routes


async def with_body(given: Parameters, request: Request) -> Parameters:
    """The fields of a JSON body beat the query's."""
    if body := await request.body():
        if isinstance(content := lenient_json(body), dict):
            return validated(type(given), dict(given) | {to_snake(key): each for key, each in content.items()})
        if "json" in request.headers.get("content-type", ""):
            raise BadRequest("The body must be a JSON object.")
    return given


def status_response(answer: Answer) -> PrettyJson:
    return PrettyJson({"status": answer.text}, answer.status)
