"""OpenAI's API. A request goes to the model that its body names, whose handler finds the route in `url_path`."""

import json
import time
from collections.abc import Callable
from typing import Any

from fastapi import Request
from pydantic_core import from_json

from ...errors import BadRequest, ModelNotFound, NoRoom, ServingError, TooManyRequests
from ...routing.pending import PendingRequest
from ...routing.prefixes import hint_for
from ...routing.router import Router
from ...transport.records import Model
from ...transport.wire import Part
from ..tokens import Tokens
from .app import OPENAI_ROUTES, PrettyJson, Routes, openai_error
from .predictions import Prediction, body_parts, submit

_ANY_BODY: dict[str, Any] = {"requestBody": {"content": {"application/json": {}, "multipart/form-data": {}}}}


class OpenAiRoutes(Routes):
    def __init__(self, router: Router, tokens: Tokens | None) -> None:
        super().__init__(tokens, "inference")
        self._router, self._started = router, int(time.time())
        self.add("GET", "/v1/models", self.list_models)
        self.add("GET", "/v1/models/{model:path}", self.describe_model)
        for path in OPENAI_ROUTES:
            self.add("POST", path, self._forwarder(path), openapi_extra=_ANY_BODY)

    async def list_models(self) -> PrettyJson:
        """The models, by the names that requests give."""
        return PrettyJson({"object": "list", "data": list(map(self._card, self._router.registry.defaults.values()))})

    async def describe_model(self, model: str) -> PrettyJson:
        """One of the models."""
        return PrettyJson(self._card(self._find(model)))

    def _forwarder(self, path: str) -> Callable[[Request], Any]:
        async def forward(request: Request) -> Prediction:
            """As in OpenAI's API."""
            exchange, body = request.scope["exchange"], await request.body()
            if path.startswith("/v1/audio/"):
                parts, hint = body_parts(exchange, "predict", body), None
                fields = {name: value.decode(errors="replace") for name, _, value in parts if name == "model"}
            else:  # Whatever its type is said to be: curl calls it a form.
                parts, fields = list[Part]([("body", "application/json", body)]), _document(body)
                hint = hint_for(fields, exchange.headers.get("authorization", ""))
            (name, _), is_stream = self._find(fields.get("model")).key, fields.get("stream") is True
            try:
                pending = submit(self._router, exchange, name, None, "predict", parts, path[1:], hint, is_stream)
            except NoRoom:
                raise _no_room(self._router, name) from None
            return _Completion(pending, self._router, name)

        return forward

    def _find(self, wanted: Any) -> Model:
        defaults = self._router.registry.defaults
        by_alias = {_alias(model): model for model in defaults.values()}
        if isinstance(wanted, str) and (model := by_alias.get(wanted) or defaults.get(wanted)):
            return model
        if wanted is None and len(defaults) == 1:
            return next(iter(defaults.values()))
        served = f"This server has {', '.join(by_alias) or 'none'}."
        if not isinstance(wanted, str):
            raise BadRequest(f"`model` must be a model's name. {served}")
        raise ModelNotFound(f"There is no model {wanted[:200]!r}. {served}")

    def _card(self, model: Model) -> dict[str, Any]:
        return {"id": _alias(model), "object": "model", "created": self._started, "owned_by": "torchkiln"}


class _Completion(Prediction):
    def __init__(self, pending: PendingRequest, router: Router, name: str) -> None:
        super().__init__(pending)
        self._router, self._name = router, name

    def refusal(self, error: ServingError) -> ServingError:
        return _no_room(self._router, self._name) if isinstance(error, NoRoom) else error

    def last_words(self, error: ServingError) -> bytes:
        """The event on which OpenAI's clients raise."""
        return f"data: {json.dumps(openai_error(error))}\n\n".encode()


def _no_room(router: Router, name: str) -> ServingError:
    """TorchServe has one refusal for a full queue and for a model without workers."""
    model = router.registry.defaults.get(name)
    if not (model and router.readiness(model.key)[0]):
        return ServingError(f"{name} has no worker that is ready.", 503)
    return TooManyRequests(f"{model.deployment.settings.job_queue_size} requests wait for {_alias(model)} already.")


def _alias(model: Model) -> str:
    alias = model.deployment.recipe.manifest["model"].get("alias")
    return alias if isinstance(alias, str) and not model.entry.is_renamed else model.key[0]


def _document(body: bytes) -> dict[str, Any]:
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise BadRequest("The body must be a JSON object.")
    return document
