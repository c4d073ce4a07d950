"""From an HTTP request to the router, and from the replies to the response."""

import functools
import logging
import re

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...errors import BadRequest, ServingError
from ...routing.pending import PendingRequest
from ...routing.prefixes import Hint
from ...routing.router import Router
from ...transport.wire import CLIENT_LEFT, JSON_LENGTH_HEADER, URL_METHOD, URL_PATH, Kind, Part, Reply, Request
from ..tokens import Tokens
from .app import error_response
from .exchange import Exchange
from .forms import check_names, media_type_of, parts_of

log = logging.getLogger("torchkiln.serve")

_NAME = r"([\w.+-]+)"
_SHORT_CUTS: dict[str, Kind] = {
    rf"/predictions/{_NAME}(?:/{_NAME})?": "predict",
    rf"/v1/models/{_NAME}():predict": "predict",
    rf"/v2/models/{_NAME}(?:/versions/{_NAME})?/infer": "tensors",
}


def submit(
    router: Router,
    exchange: Exchange,
    name: str,
    version: str | None,
    kind: Kind,
    parts: list[Part],
    path: str = "",
    hint: Hint | None = None,
    is_stream: bool = False,
) -> PendingRequest:
    if len(parts) > 1:
        check_names(parts)
    given, headers, seconds = exchange.headers, exchange.spelled_headers, None
    # The handler reads these flags from a batch's first request, so a client must not be able to set them.
    if "describe" in given:
        headers["describe"] = "False"
    headers[URL_PATH], headers["explain"] = path, "True" if kind == "explain" else "False"
    if path:
        headers[URL_METHOD] = exchange.method
    if kind == "tensors" and JSON_LENGTH_HEADER.lower() in given:
        headers[JSON_LENGTH_HEADER] = given[JSON_LENGTH_HEADER.lower()]
    if (timeout := given.get("x-request-timeout-ms")) is not None:
        if not re.fullmatch(r"\d{1,12}(\.\d+)?", timeout, re.ASCII):
            raise BadRequest("X-Request-Timeout-Ms must be a number of milliseconds.")
        seconds = float(timeout) / 1000
    if exchange.is_over:  # Its client has left while the body was being inflated.
        raise ClientDisconnect
    pending = router.submit(name, version, Request(exchange.id, kind, headers, parts), seconds, is_stream, hint)
    exchange.on_close = pending.abandon
    return pending


def body_parts(exchange: Exchange, kind: Kind, body: bytes) -> list[Part]:
    content_type = exchange.headers.get("content-type", "")
    return [("body", media_type_of(content_type), body)] if kind == "tensors" else parts_of(content_type, body)


class Prediction(Response):
    """The replies to one request: an answer, a stream or an error."""

    def __init__(self, pending: PendingRequest) -> None:
        super().__init__()
        self._pending = pending

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if (reply := await self._pending.next_reply()).is_error:
                status = 507 if reply.status == 413 else reply.status  # As TorchServe.
                raise ServingError(reply.body.decode(errors="replace"), status)
        except ServingError as error:
            return await error_response(self.refusal(error), scope["path"])(scope, receive, send)
        await send({"type": "http.response.start", "status": reply.status, "headers": _headers(reply)})
        while not reply.is_error:
            has_more = self._pending.has_more
            await send({"type": "http.response.body", "body": reply.body, "more_body": has_more})
            if not has_more:
                return
            reply = await self._pending.next_reply()
        if reply != CLIENT_LEFT:
            cause = ServingError(reply.body.decode(errors="replace"), reply.status)
            log.warning("The stream of %s broke off: %s", scope["path"], cause)
            if words := self.last_words(cause):
                await send({"type": "http.response.body", "body": words})

    def refusal(self, error: ServingError) -> ServingError:
        return error

    def last_words(self, error: ServingError) -> bytes:
        """For a stream that has failed. Without any, its client can tell from the missing last chunk."""
        return b""


class ShortCut:
    """Takes a plain prediction past FastAPI, which costs several times what all the rest of the server does.

    docs/benchmarks/serving.md has the figures. It leads to the same `submit` as the routes.
    """

    def __init__(self, router: Router, tokens: Tokens | None, max_bytes: int) -> None:
        self._router, self._tokens, self._max_bytes = router, tokens, max_bytes

    def take(self, exchange: Exchange) -> bool:
        headers = exchange.headers
        is_plain = exchange.method == "POST" and "origin" not in headers and "content-encoding" not in headers
        if not (is_plain and exchange.is_whole and exchange.size <= self._max_bytes):
            return False
        if not (route := _route_of(exchange.target[:300])):
            return False
        try:
            if self._tokens:
                self._tokens.check("inference", headers.get("authorization"))
            pending = submit(self._router, exchange, *route, body_parts(exchange, route[2], b"".join(exchange.chunks)))
        except ServingError as error:
            exchange.run(error_response(error, exchange.target.decode()))
            return True
        if pending.is_done:
            _answer(exchange, pending)
        else:
            pending.on_reply = functools.partial(_answer, exchange, pending)
        return True


@functools.lru_cache(1000)
def _route_of(target: bytes) -> tuple[str, str | None, Kind] | None:
    for pattern, kind in _SHORT_CUTS.items():
        if len(target) < 300 and (match := re.fullmatch(pattern, target.decode("latin-1"), re.ASCII)):
            return match[1], match[2] or None, kind
    return None


def _answer(exchange: Exchange, pending: PendingRequest) -> None:
    if pending.is_done and not (reply := pending.replies[0]).is_error:
        exchange.respond(reply.status, _headers(reply), reply.body)
    elif not exchange.is_over:
        exchange.run(Prediction(pending))


def _headers(reply: Reply) -> list[tuple[bytes, bytes]]:
    own = [(name.encode(), value.encode()) for name, value in reply.headers.items()] if reply.headers else []
    return [*own, (b"content-type", b"application/json")] if reply.is_json else own
