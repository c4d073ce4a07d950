"""The Open Inference Protocol's service. Tensors go to an instance, and come back, in HTTP's binary form."""

import json
import struct
from typing import Any

from ...errors import BadRequest, ServingError
from ...routing.router import Router
from ...transport.wire import JSON_LENGTH_HEADER, Reply, Request
from ..metadata import is_healthy, is_model_ready, model_metadata, server_metadata
from .service import Call, text_metadata

Fields = dict[str, Any]


class OpenInferenceService:
    names = "inference.GRPCInferenceService", "org.pytorch.serve.grpc.openinference.GRPCInferenceService"

    def __init__(self, router: Router) -> None:
        self._router = router

    async def server_live(self, request: Any, call: Call) -> Fields:
        return {"value": True}

    async def server_ready(self, request: Any, call: Call) -> Fields:
        return {"value": is_healthy(self._router)}

    async def model_ready(self, request: Any, call: Call) -> Fields:
        try:
            return {"value": is_model_ready(self._router, request.name, request.version)}
        except ServingError:
            return {"value": False}

    async def server_metadata(self, request: Any, call: Call) -> Fields:
        return server_metadata()

    async def model_metadata(self, request: Any, call: Call) -> Fields:
        return model_metadata(self._router.registry, request.name, request.version)

    async def model_infer(self, request: Any, call: Call) -> Fields:
        text, raws = _as_binary(request)
        headers = text_metadata(call) | {JSON_LENGTH_HEADER: str(len(text)), "explain": "False", "describe": "False"}
        job = Request(self._router.new_id(), "tensors", headers, [("body", "", b"".join([text, *raws]))])
        with self._router.submit(request.model_name, request.model_version, job, call.time_remaining()) as pending:
            while pending.has_more:
                reply = await pending.next_reply()
        if reply.is_error or reply.status >= 400:
            raise ServingError(reply.body.decode(errors="replace"), reply.status)
        return _from_binary(reply)


def _as_binary(request: Any) -> tuple[bytes, list[bytes]]:
    given = list(request.raw_input_contents)
    if given and len(given) != len(request.inputs):
        raise BadRequest(f"There are {len(request.inputs)} inputs, and {len(given)} raw_input_contents.")
    inputs, raws = [], []
    for tensor, raw in zip(request.inputs, given or [None] * len(request.inputs)):
        entry = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        parameters = _parameters(tensor)
        if raw is None and tensor.datatype == "BYTES":
            raw = b"".join(struct.pack("<I", len(each)) + each for each in tensor.contents.strings)
        if raw is None:
            data = [
                each for field, values in tensor.contents.ListFields() if field.name != "strings" for each in values
            ]
            inputs.append(entry | {"parameters": parameters, "data": data})
        else:
            inputs.append(entry | {"parameters": parameters | {"binary_data_size": len(raw)}})
            raws.append(raw)
    document = {
        "id": request.id,
        "inputs": inputs,
        "outputs": [{"name": each.name} for each in request.outputs],
        "parameters": _parameters(request) | {"binary_data_output": True},
    }
    return json.dumps(document).encode(), raws


def _parameters(holder: Any) -> Fields:
    return {name: value for name, choice in holder.parameters.items() for _, value in choice.ListFields()}


def _from_binary(reply: Reply) -> Fields:
    position = int(reply.headers[JSON_LENGTH_HEADER])
    document, raws = json.loads(reply.body[:position]), []
    for output in document["outputs"]:
        start, position = position, position + output.pop("parameters")["binary_data_size"]
        raws.append(reply.body[start:position])
    names = {key: str(document[key]) for key in ("model_name", "model_version", "id")}
    return names | {"outputs": document["outputs"], "raw_output_contents": raws}
