"""uvicorn, with what TorchServe's handlers and our limits need of a connection."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MOST_HEADER_BYTES = 64 << 10
MOST_CONNECTIONS = 10_000
_IDLE_SECONDS = 650  # Longer than load balancers keep a connection, so that they never send on one that we close.


class Line:
    """A connection's transport. uvicorn writes a response's head and body apart, which wakes the client twice."""

    read_on: Callable[[], None]  # After a large piece of a body, uvicorn stops reading.

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self.is_closing = transport, transport.is_closing
        self._held: list[bytes] | None = None
        self._on_close: Callable[[], None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def hold(self) -> None:
        self._held = []

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._transport.write(data)
        else:
            self._held.append(data)

    def release(self) -> None:
        held, self._held = self._held, None
        if held and not self.is_closing():
            self._transport.write(b"".join(held))

    def close(self) -> None:
        self.release()
        self._transport.close()

    def on_close(self, callback: Callable[[], None] | None) -> None:
        """ASGI's way to learn of it would cost a task for each request."""
        self._on_close = callback
        if self.is_closing():
            self.report_closed()

    def report_closed(self) -> None:
        if self._on_close:
            self._on_close()


class _Connection(HttpToolsProtocol):
    _header_bytes = 0
    _is_in_headers = False

    def connection_made(self, transport: Any) -> None:
        self._line = Line(transport)
        super().connection_made(cast(asyncio.Transport, self._line))
        self._line.read_on = self.flow.resume_reading

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._line.report_closed()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._is_in_headers:
            self._header_bytes += len(data)
            if self._header_bytes > MOST_HEADER_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are longer than {MOST_HEADER_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_headers, self._header_bytes = True, 0
        self._spelled: dict[str, str] = {}
        cast(dict[str, Any], self.scope).update(spelled_headers=self._spelled, line=self._line)

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        self._spelled[name.decode("latin-1")] = value.decode("latin-1").rstrip()  # ASGI keeps only lower-case names.

    def on_headers_complete(self) -> None:
        self._is_in_headers = False
        super().on_headers_complete()


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, key_file: str | None, certificate_file: str | None) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_Connection,
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                limit_concurrency=MOST_CONNECTIONS,
                timeout_keep_alive=_IDLE_SECONDS,
                ssl_keyfile=key_file,
                ssl_certfile=certificate_file,
            )
        )

    def drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Several listeners share one process, which handles its signals itself."""
        yield
