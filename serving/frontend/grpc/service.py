"""Makes gRPC services of coroutines: checks the token, and turns refusals into status codes."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc
from pydantic.alias_generators import to_snake

from ...errors import InvalidKey, ServingError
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


def status_code(error: ServingError) -> grpc.StatusCode:
    if isinstance(error, InvalidKey):
        return grpc.StatusCode.PERMISSION_DENIED
    other = grpc.StatusCode.FAILED_PRECONDITION if 400 <= error.status < 500 else grpc.StatusCode.INTERNAL
    return _CODES.get(error.status, other)


def text_metadata(call: Call) -> dict[str, str]:
    """A key that comes twice gets both values, as a header does."""
    texts: dict[str, str] = {}
    for key, value in call.invocation_metadata():
        if isinstance(value, str):
            texts[key] = f"{texts[key]}, {value}" if key in texts else value
    return texts


def handlers(service: Any, tokens: Tokens | None, role: Role) -> list[grpc.GenericRpcHandler]:
    """`service` has `names`, and for each method of the first a coroutine that gives the fields of its responses."""

    @contextlib.asynccontextmanager
    async def guarded(call: Call) -> AsyncIterator[None]:
        try:
            if tokens:
                tokens.check(role, text_metadata(call).get("authorization"))
            yield
        except ServingError as error:
            text = str(error)
            if len(text) > _MAX_DETAIL:
                text = f"{text[: _MAX_DETAIL // 2]} ... {text[-_MAX_DETAIL // 2 :]}"
            await call.abort(status_code(error), text)

    def handler(method: Any) -> Any:
        answer, response = getattr(service, to_snake(method.name)), MESSAGES[method.output_type.name]

        async def once(request: Any, call: Call) -> Any:
            async with guarded(call):
                return response(**await answer(request, call))

        async def stream(request: Any, call: Call) -> None:
            async with guarded(call), contextlib.aclosing(answer(request, call)) as answers:
                async for fields in answers:
                    await call.write(response(**fields))

        codecs = MESSAGES[method.input_type.name].FromString, response.SerializeToString
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, *codecs)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, *codecs)
        return grpc.unary_unary_rpc_method_handler(once, *codecs)

    methods = {method.name: handler(method) for method in POOL.FindServiceByName(service.names[0]).methods}
    return [grpc.method_handlers_generic_handler(name, methods) for name in service.names]
