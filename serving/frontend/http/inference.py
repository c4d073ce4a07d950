"""The routes of the inference address."""

import asyncio
import contextlib
import zlib
from typing import Any

from fastapi import Request

from ...errors import BadRequest, TooLarge
from ...routing.router import Router
from ...transport.wire import ROUTE_METHODS, Kind, Part
from ..metadata import is_healthy, is_model_ready, model_metadata, server_metadata
from ..tokens import Tokens
from .app import PrettyJson, Routes, Version
from .predictions import Prediction, body_parts, submit

_ANY = "POST PUT GET"
_ANY_BODY: dict[str, Any] = {"requestBody": {"content": {"*/*": {}}}}


class InferenceRoutes(Routes):
    def __init__(self, router: Router, tokens: Tokens | None, max_bytes: int) -> None:
        super().__init__(tokens, "inference")
        self._router, self._max_bytes = router, max_bytes
        model = "/v2/models/{name}[/versions/{version}]"
        self.add(_ANY, "/predictions/{name}[/{version}]", self.predict, openapi_extra=_ANY_BODY)
        self.add("POST", f"{model}/infer", self.infer, openapi_extra=_ANY_BODY)
        self.add("GET POST HEAD", "/ping", self.ping)
        self.add(_ANY, "/explanations/{name}[/{version}]", self.explain, openapi_extra=_ANY_BODY)
        self.add(_ANY, "/invocations", self.invoke_by_field, openapi_extra=_ANY_BODY)
        self.add(_ANY, "/models/{name}/invoke", self.invoke, openapi_extra=_ANY_BODY)
        self.add(_ANY, "/v1/models/{name}:predict", self.predict, openapi_extra=_ANY_BODY)
        self.add(_ANY, "/v1/models/{name}:explain", self.explain, openapi_extra=_ANY_BODY)
        self.add("POST", f"{model}/explain", self.explain, openapi_extra=_ANY_BODY)
        self.add("GET", "/v2", self.describe_server)
        self.add("GET", f"{model}/ready", self.model_ready)
        self.add("GET", model, self.describe_model)
        self.add(_ANY, "/{name}[/{version}]/predict", self.invoke, openapi_extra=_ANY_BODY)
        for path in "/predictions/{name}/{version}/{path:path}", "/routes/{name}/{path:path}":
            self.add(" ".join(ROUTE_METHODS), path, self.call_route, openapi_extra=_ANY_BODY)

    async def ping(self) -> PrettyJson:
        """Whether every model's default version has its workers."""
        is_ready = is_healthy(self._router)
        return PrettyJson({"status": "Healthy" if is_ready else "Unhealthy"}, 200 if is_ready else 500)

    async def predict(self, request: Request, name: str, version: Version) -> Prediction:
        """Run the model's handler on the body."""
        return await self._run(request, name, version, "predict")

    async def explain(self, request: Request, name: str, version: Version) -> Prediction:
        """Run the handler's `explain_handle` on the body."""
        return await self._run(request, name, version, "explain")

    async def infer(self, request: Request, name: str, version: Version) -> Prediction:
        """Run the model on tensors, by the Open Inference Protocol."""
        return await self._run(request, name, version, "tensors")

    async def invoke(self, request: Request, name: str, version: Version) -> Prediction:
        """Predict, with the query's fields in the row."""
        exchange, registry = request.scope["exchange"], self._router.registry
        parts = _query_parts(request) + body_parts(exchange, "predict", await request.body())
        name = name or next((value.decode(errors="replace") for key, _, value in parts if key == "model_name"), "")
        at_start = [name for name, model in registry.defaults.items() if model.is_from_start]
        if not name and len(at_start) != 1:
            raise BadRequest("Parameter model_name is required.")
        return Prediction(submit(self._router, exchange, name or at_start[0], version, "predict", parts))

    async def invoke_by_field(self, request: Request) -> Prediction:
        """Predict, with the query's fields in the row. One of them may be `model_name`."""
        return await self.invoke(request, "", None)

    async def call_route(self, request: Request, name: str, version: Version, path: str) -> Prediction:
        """Run one of the handler's own routes, or the handler with the header `url_path`."""
        self._router.check_room(name, version)
        exchange = request.scope["exchange"]
        parts = _query_parts(request) + body_parts(exchange, "predict", await request.body())
        return Prediction(submit(self._router, exchange, name, version, "predict", parts, path))

    async def describe_server(self) -> Any:
        """The server's name, version and extensions."""
        return server_metadata()

    async def model_ready(self, name: str, version: Version) -> PrettyJson:
        """Whether the model has its workers."""
        is_ready = is_model_ready(self._router, name, version)
        return PrettyJson({"name": name, "ready": is_ready}, 200 if is_ready else 400)

    async def describe_model(self, name: str, version: Version) -> Any:
        """The model's versions, and the tensors that its model-config.yaml declares."""
        return model_metadata(self._router.registry, name, version)

    async def _run(self, request: Request, name: str, version: str | None, kind: Kind) -> Prediction:
        self._router.check_room(name, version)
        exchange, body = request.scope["exchange"], await request.body()
        if kind == "tensors" and (encoding := request.headers.get("content-encoding") or "identity") != "identity":
            body = await asyncio.to_thread(self._inflate, body, encoding)
        return Prediction(submit(self._router, exchange, name, version, kind, body_parts(exchange, kind, body)))

    def _inflate(self, body: bytes, encoding: str) -> bytes:
        inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # gzip or deflate.
        with contextlib.suppress(zlib.error):  # Then it has not reached its end.
            body = inflater.decompress(body, self._max_bytes + 1)
        if len(body) > self._max_bytes:
            raise TooLarge(f"The request inflates to more than max_request_size, {self._max_bytes:,} bytes.")
        if not inflater.eof:
            raise BadRequest(f"The body cannot be read as {encoding}. gzip and deflate are supported.")
        return body


def probe_routes(router: Router) -> Routes:
    """They need no key, which a probe could not renew, and so they tell nothing but yes or no."""

    async def live() -> Any:
        """Whether the server answers at all."""
        return {"live": True}

    async def ready() -> PrettyJson:
        """Whether every model's default version has its workers."""
        is_ready = is_healthy(router)
        return PrettyJson({"ready": is_ready}, 200 if is_ready else 400)

    routes = Routes(None, "inference")
    routes.add("GET HEAD", "/v2/health/live", live)
    routes.add("GET HEAD", "/v2/health/ready", ready)
    return routes


def _query_parts(request: Request) -> list[Part]:
    return [(key, "", value.encode()) for key, value in request.query_params.multi_items()]
