"""Makes gRPC services of coroutines: checks the token, logs the call, and turns refusals into status codes."""

import asyncio
import contextlib
import contextvars
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from pydantic.alias_generators import to_snake

from ...errors import InvalidKey, ServingError
from ...transport.wire import CLIENTS_REQUEST_ID
from ..access_log import AccessLog, End
from ..tokens import Role, Tokens
from .descriptors import MESSAGES, POOL

Call = Any  # grpc.aio's ServicerContext.
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    405: grpc.StatusCode.PERMISSION_DENIED,
    409: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    416: grpc.StatusCode.OUT_OF_RANGE,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    501: grpc.StatusCode.UNIMPLEMENTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_MAX_DETAIL = 2000  # Characters. Clients drop a status whose metadata is long.
_REQUEST_ID = "x-request-id"
_CALL_ID = contextvars.ContextVar[str]("call id")  # Each call runs in a task of its own.


def status_code(error: ServingError) -> grpc.StatusCode:
    if isinstance(error, InvalidKey):
        return grpc.StatusCode.PERMISSION_DENIED
    other = grpc.StatusCode.FAILED_PRECONDITION if 400 <= error.status < 500 else grpc.StatusCode.INTERNAL
    return _CODES.get(error.status, other)


def text_metadata(call: Call) -> dict[str, str]:
    """For a handler. It always has the call's id, so that the handler's log agrees with the access log."""
    return _given_metadata(call) | {_REQUEST_ID: _CALL_ID.get()}


def _given_metadata(call: Call) -> dict[str, str]:
    """A key that comes twice gets both values, as a header does."""
    texts: dict[str, str] = {}
    for key, value in call.invocation_metadata():
        if isinstance(value, str):
            texts[key] = f"{texts[key]}, {value}" if key in texts else value
    return texts


@dataclasses.dataclass
class _Outcome:
    code: grpc.StatusCode = grpc.StatusCode.UNKNOWN  # What gRPC answers to a fault of ours.
    end: End = "broken off"
    sent_bytes: int = 0


def handlers(
    service: Any, role: Role, tokens: Tokens | None, new_id: Callable[[], str], access_log: AccessLog | None
) -> list[grpc.GenericRpcHandler]:
    """`service` has `names`, and for each method of the first a coroutine that gives the fields of its responses."""

    @contextlib.asynccontextmanager
    async def guarded(call: Call, path: bytes) -> AsyncIterator[_Outcome]:
        given, outcome, began = _given_metadata(call), _Outcome(), time.monotonic()
        call_id = own if CLIENTS_REQUEST_ID.fullmatch(own := given.get(_REQUEST_ID, "")) else new_id()
        _CALL_ID.set(call_id)
        call.set_trailing_metadata(((_REQUEST_ID, call_id),))
        client = _address_of(call.peer()) if access_log else ""
        try:
            if tokens:
                tokens.check(role, given.get("authorization"))
            yield outcome
            outcome.code, outcome.end = grpc.StatusCode.OK, "complete"
        except ServingError as error:
            text, outcome.code = str(error), status_code(error)
            outcome.end = "broken off" if outcome.sent_bytes else "complete"
            if len(text) > _MAX_DETAIL:
                text = f"{text[: _MAX_DETAIL // 2]} ... {text[-_MAX_DETAIL // 2 :]}"
            await call.abort(outcome.code, text)
        except (asyncio.CancelledError, grpc.aio.InternalError):  # The latter is a write to a call that has ended.
            outcome.code, outcome.end = grpc.StatusCode.CANCELLED, "client left"
            raise
        finally:
            if access_log:
                status = outcome.code.name
                access_log.record(client, "gRPC", path, status, outcome.sent_bytes, began, call_id, outcome.end)

    def handler(name: str, method: Any) -> Any:
        answer, response = getattr(service, to_snake(method.name)), MESSAGES[method.output_type.name]
        path = f"/{name}/{method.name}".encode()

        async def once(request: Any, call: Call) -> bytes:
            async with guarded(call, path) as outcome:
                message = response(**await answer(request, call)).SerializeToString()
                outcome.sent_bytes = len(message)
                return message

        async def stream(request: Any, call: Call) -> None:
            async with guarded(call, path) as outcome, contextlib.aclosing(answer(request, call)) as answers:
                async for fields in answers:
                    await call.write(message := response(**fields).SerializeToString())
                    outcome.sent_bytes += len(message)

        decode = MESSAGES[method.input_type.name].FromString
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, decode)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, decode)
        return grpc.unary_unary_rpc_method_handler(once, decode)

    methods = POOL.FindServiceByName(service.names[0]).methods
    return [
        grpc.method_handlers_generic_handler(name, {method.name: handler(name, method) for method in methods})
        for name in service.names
    ]


def _address_of(peer: str) -> str:
    """gRPC writes `ipv4:127.0.0.1:80` and `ipv6:%5B::1%5D:80`."""
    return unquote(peer.partition(":")[2])
