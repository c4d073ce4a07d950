"""TorchServe's two services."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

from ...errors import MethodNotAllowed, ModelNotFound, NoRoom, ServingError, VersionNotFound
from ...routing.router import Router
from ...transport.wire import SEQUENCE_ID, URL_PATH, Request
from ..bodies import pretty_json, validated
from ..management import Management, Page, Registration, Scaling
from ..metadata import is_healthy
from .service import Call, status_code, text_metadata

Fields = dict[str, Any]


class InferenceService:
    names = ("org.pytorch.serve.grpc.inference.InferenceAPIsService",)

    def __init__(self, router: Router) -> None:
        self._router = router

    async def ping(self, request: Any, call: Call) -> Fields:
        return {"text": pretty_json({"status": "Healthy" if is_healthy(self._router) else "Unhealthy"})}

    async def predictions(self, request: Any, call: Call) -> Fields:
        answers = self.stream_predictions(request, call, is_stream=False)
        chunks = [fields async for fields in answers]
        return chunks[0] | {"prediction": b"".join(each["prediction"] for each in chunks)}

    async def stream_predictions(
        self, request: Any, call: Call, is_stream: bool = True
    ) -> AsyncGenerator[Fields, None]:
        if not request.model_name:
            raise ServingError("Parameter model_name is required.")
        headers = text_metadata(call) | {"explain": "False", "describe": "False", URL_PATH: ""}
        if request.sequence_id:
            headers[SEQUENCE_ID] = request.sequence_id
        parts = [(name, "", value) for name, value in request.input.items()]
        job = Request(self._router.new_id(), "predict", headers, parts)
        model = request.model_name, request.model_version
        try:
            with self._router.submit(*model, job, call.time_remaining(), is_stream) as pending:
                while pending.has_more:
                    reply = await pending.next_reply()
                    if reply.is_error or reply.status >= 400:
                        raise ServingError(reply.body.decode(errors="replace"), reply.status)
                    yield {"prediction": reply.body, "sequence_id": reply.headers.get(SEQUENCE_ID)}
        except (ModelNotFound, VersionNotFound, NoRoom) as error:
            raise ServingError(str(error)) from None  # TorchServe's clients know these refusals as INTERNAL.

    async def stream_predictions_2(self, requests: AsyncIterator[Any], call: Call) -> AsyncGenerator[Fields, None]:
        """One request after another. A failure is answered in the stream, which goes on."""
        async for request in requests:
            sequence = {"sequence_id": request.sequence_id or None}
            try:
                async with contextlib.aclosing(self.stream_predictions(request, call)) as answers:
                    async for fields in answers:
                        yield fields | sequence if request.sequence_id else fields
            except ServingError as error:
                yield {"status": {"code": status_code(error).value[0], "message": str(error)}} | sequence


class ManagementService:
    names = ("org.pytorch.serve.grpc.management.ManagementAPIsService",)

    def __init__(self, router: Router, may_change_models: bool) -> None:
        self._management, self._may_change_models = Management(router), may_change_models

    async def list_models(self, request: Any, call: Call) -> Fields:
        return {"text": pretty_json(self._management.list_models(validated(Page, _given(request))))}

    async def describe_model(self, request: Any, call: Call) -> Fields:
        return {"text": pretty_json(await self._management.describe(request.name, request.version, request.customized))}

    async def register_model(self, request: Any, call: Call) -> Fields:
        self._check_model_api()
        registration = validated(Registration, _given(request) | {"synchronous": request.synchronous})
        return {"text": (await self._management.register(registration)).text}

    async def unregister_model(self, request: Any, call: Call) -> Fields:
        self._check_model_api()
        return {"text": (await self._management.unregister(request.name, request.version)).text}

    async def scale_worker(self, request: Any, call: Call) -> Fields:
        scaling = validated(Scaling, _given(request))
        return {"text": (await self._management.scale(request.name, request.version, scaling)).text}

    async def set_default(self, request: Any, call: Call) -> Fields:
        return {"text": (await self._management.set_default(request.name, request.version)).text}

    def _check_model_api(self) -> None:
        if not self._may_change_models:
            raise MethodNotAllowed("Model API disabled")


def _given(request: Any) -> Fields:
    """A zero cannot be told from a field that was left out, so it means the default."""
    return {field.name: value for field, value in request.ListFields()}
