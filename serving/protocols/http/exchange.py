"""One request and its response."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT

from ...errors import TooLarge
from ..bodies import pretty_json
from .connections import Line


class ClientLeft(Exception):
    pass


class Exchange:
    __slots__ = "_most_bytes", "_send", "headers", "id", "line", "receive", "scope", "status"

    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: str, most_bytes: int) -> None:
        self.scope, self.receive, self._send, self.id, self._most_bytes = scope, receive, send, request_id, most_bytes
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.line: Line = scope["line"]
        self.status = 0  # Until the response has begun.

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.scope["query_string"].decode(errors="replace"), keep_blank_values=True)

    async def body(self) -> bytes:
        chunks, size, declared = [], 0, int(self.headers.get(b"content-length", 0))
        while max(size, declared) <= self._most_bytes:
            message = await self.receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            chunks.append(message["body"])
            size += len(chunks[-1])
            if not message["more_body"] and size <= self._most_bytes:
                if size > HIGH_WATER_LIMIT:
                    self.line.read_on()  # Or we would not notice if the client left.
                return b"".join(chunks)
        raise TooLarge(f"The request is larger than max_request_size, {self._most_bytes:,} bytes.")

    async def start(self, status: int, headers: Mapping[str, str], length: int | None) -> None:
        """Without a length, the body goes in chunks."""
        self.status = status
        lines = [(b"x-request-id", self.id.encode())]
        if length is not None:
            lines.append((b"content-length", b"%d" % length))
        if "cache-control" not in headers:
            lines.append((b"cache-control", b"no-store"))
        lines += [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": lines})

    async def write(self, body: bytes, has_more: bool) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": has_more})

    async def respond(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        body = b"" if status in (204, 304) else body
        self.line.hold()
        try:
            await self.start(status, headers, len(body))
            await self.write(body, False)
        finally:
            self.line.release()

    async def respond_json(self, status: int, content: Any) -> None:
        await self.respond(status, pretty_json(content).encode(errors="replace"), {"content-type": "application/json"})
