"""One HTTP request and its response, to be used directly or through ASGI."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message

from ...errors import TooLarge
from ...transport.wire import CLIENTS_REQUEST_ID

if TYPE_CHECKING:
    from .connection import Connection

log = logging.getLogger("torchkiln.serve")

_PHRASES = {each.value: each.phrase.encode() for each in HTTPStatus}


class Exchange:
    is_whole = False  # All of the request has come.
    has_begun = False  # It has been handed to the app.
    is_over = False  # It is answered, or its client has left.
    status = 0  # Until the response has begun.
    size = 0  # Of the body so far, or as declared if that is too large.
    on_close: Callable[[], None] | None = None  # For a client that leaves unanswered.
    _arrival: asyncio.Event | None = None

    def __init__(self, connection: "Connection", request_id: str, method: str, target: bytes) -> None:
        self.connection, self.id, self.method, self.target = connection, request_id, method, target
        self.headers: dict[str, str] = {}  # By their names in lower case.
        self.spelled_headers: dict[str, str] = {}  # As the client wrote them, which is how handlers get them.
        self.chunks: list[bytes] = []
        self.keeps_alive = True

    @property
    def shown_id(self) -> str:
        """The id for answers and logs: the client's own, if it is fit for them. Only `id` is sure to be unique."""
        if "x-request-id" not in self.headers:
            return self.id
        spelled = self.spelled_headers  # Of several spellings, the one that the instance will find for its log.
        own = spelled.get("x-request-id", next(spelled[name] for name in spelled if name.lower() == "x-request-id"))
        return own if CLIENTS_REQUEST_ID.fullmatch(own) else self.id

    def path_and_query(self) -> tuple[bytes, bytes]:
        try:
            url = httptools.parse_url(self.target)
        except httptools.HttpParserInvalidURLError:
            return b"*", b""  # It is no route's.
        return url.path or b"/", url.query or b""

    def wake(self) -> None:
        if self._arrival:
            self._arrival.set()

    async def body(self) -> bytes:
        limit = self.connection.server.max_body_bytes
        if not (self.is_whole or self.is_over or self.size > limit):
            if self.headers.pop("expect", "").lower() == "100-continue":
                self.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._arrival = asyncio.Event()
            await self._arrival.wait()
        if self.size > limit:
            raise TooLarge(f"The request is larger than max_request_size, {limit:,} bytes.")
        if not self.is_whole:
            raise ClientDisconnect
        body, self.chunks = b"".join(self.chunks), []
        return body

    def respond(self, status: int, headers: Iterable[tuple[bytes, bytes]], body: bytes) -> None:
        body = b"" if status in (204, 304) else body
        head = self._head(status, headers, b"content-length: %d" % len(body))
        self.connection.write(self, head if self.method == "HEAD" else head + body, is_last=True)

    def run(self, app: ASGIApp) -> None:
        self.connection.server.spawn(self._run(app))

    def _head(self, status: int, headers: Iterable[tuple[bytes, bytes]], framing: bytes) -> bytes:
        # A client that was not asked for the body that it has announced may or may not send it.
        self.keeps_alive &= self.is_whole or "expect" not in self.headers
        if self.connection.server.is_stopping:
            self.keeps_alive &= self.connection.has_more_requests
        self.status, lines, caching = status, b"", b"cache-control: no-store\r\n"
        for name, value in headers:
            caching = b"" if name == b"cache-control" else caching
            lines += b"" if name == b"content-length" else b"%b: %b\r\n" % (name, value)
        closing = b"" if self.keeps_alive else b"connection: close\r\n"
        fields = status, _PHRASES.get(status, b""), self.shown_id.encode(), framing, caching, lines, closing
        return b"HTTP/1.1 %d %b\r\nx-request-id: %b\r\n%b\r\n%b%b%b\r\n" % fields

    async def _run(self, app: ASGIApp) -> None:
        start: Message = {}

        async def receive() -> Message:
            return {"type": "http.request", "body": await self.body()}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                return start.update(message)
            body, is_last = message.get("body", b""), not message.get("more_body")
            if is_last and not self.status:
                return self.respond(start["status"], start["headers"], body)
            head = b"" if self.status else self._head(start["status"], start["headers"], b"transfer-encoding: chunked")
            chunk = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            self.connection.write(self, head + chunk + b"0\r\n\r\n" * is_last, is_last)
            await self.connection.is_writable.wait()

        try:
            await app(self._scope(), receive, send)
        except ClientDisconnect:
            pass
        except Exception:  # A fault of ours, to which FastAPI has answered with 500 if it still could.
            log.exception("Exception in the answer to %s %r", self.method, self.target.partition(b"?")[0])
        if not self.is_over:  # Without the last chunk, the client can tell that it has failed.
            self.connection.is_broken_off |= not self.connection.transport.is_closing()
            self.connection.transport.close()

    def _scope(self) -> dict[str, Any]:
        path, query = self.path_and_query()
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "method": self.method,
            "path": unquote(path.decode("latin-1")).removesuffix("/") or "/",
            "query_string": query,
            "headers": [(name.encode("latin-1"), value.encode("latin-1")) for name, value in self.headers.items()],
            "exchange": self,
        }
