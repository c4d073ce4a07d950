"""HTTP/1.1 connections, on httptools' parser.

They are written here, and not left to uvicorn, for the speed of predictions: see docs/benchmarks/serving.md. It also
drops the letter case of headers, which TorchServe's handlers read, and sets no limit on their size.
"""

import asyncio
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Self

import httptools

from ...metrics import HOST_LABELS, MetricStore
from .exchange import Exchange

MAX_HEADER_BYTES = 64 << 10
MAX_CONNECTIONS = 10_000
_MAX_READ_AHEAD = 64 << 10  # Of pipelined requests. Past it a connection is not read, so its end goes unnoticed.
_SMALL_BYTES = 16 << 10  # A body below this is waited for. For a larger one, a refusal may come first.
_MAX_DIGITS = 20  # Of a length. The parser lets only zeros stand before them, but any number of those.
_IDLE_SECONDS = 650  # Longer than load balancers keep a connection, so that they never send on one that we close.
_TOO_LONG = f"The request's headers are longer than {MAX_HEADER_BYTES >> 10} KiB."
_COUNTERS = {kind: (f"Requests{2 if kind < 3 else 4 if kind < 5 else 5}XX", HOST_LABELS) for kind in range(2, 6)}


class HttpServer:
    def __init__(
        self, handle: Callable[[Exchange], None], new_id: Callable[[], str], metrics: MetricStore, max_body_bytes: int
    ) -> None:
        self.handle, self.new_id, self.counters, self.max_body_bytes = handle, new_id, metrics.counters, max_body_bytes
        self.connections: set[Connection] = set()
        self.is_stopping = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(
        self, listener: socket.socket, tls: ssl.SSLContext | None, connect: Callable[[Self], "Connection"] | None = None
    ) -> None:
        loop = asyncio.get_running_loop()
        create: Any = loop.create_unix_server if listener.family == socket.AF_UNIX else loop.create_server
        self._server = await create(lambda: (connect or Connection)(self), sock=listener, ssl=tls, backlog=2048)
        self.spawn(self._close_idle())

    async def stop(self) -> None:
        """Takes no more requests, and waits for the answers to those that it has."""
        self._server.close()
        self.is_stopping = True
        while self.connections:
            for connection in list(self.connections):
                connection.close_if_idle(time.monotonic())
            await asyncio.sleep(0.02)

    def drop_connections(self) -> None:
        for connection in list(self.connections):
            connection.is_broken_off = True
            connection.transport.abort()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _close_idle(self) -> None:
        while True:
            await asyncio.sleep(10)
            for connection in list(self.connections):
                connection.close_if_idle(time.monotonic() - _IDLE_SECONDS)


class Connection(asyncio.Protocol):
    """Its requests are answered one at a time, in their order."""

    transport: Any
    is_broken_off = False  # The server, and not the client, has ended it in the middle of a request.
    _reading: Exchange | None = None  # The request whose body is coming.
    _refusal: str | None = None  # It goes out once the earlier requests are answered.
    _header_bytes = 0  # Of the headers that the parser has reported.
    _silent_bytes = 0  # Read since the parser last ended a part. It buffers an unfinished header without a word.
    _ahead_bytes = 0

    def __init__(self, server: HttpServer) -> None:
        self.server, self._active_at = server, time.monotonic()
        self.is_writable = asyncio.Event()
        self.is_writable.set()
        self._exchanges: deque[Exchange] = deque()
        self._target, self._fields = b"", list[tuple[bytes, bytes]]()
        self._new_parser()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.server.connections.add(self)
        if len(self.server.connections) > MAX_CONNECTIONS:
            self._end_with(b"503 Service Unavailable", f"There are more than {MAX_CONNECTIONS:,} connections.")

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self.is_writable.set()
        while self._exchanges:
            self._give_up(self._exchanges.popleft())

    def pause_writing(self) -> None:
        self.is_writable.clear()

    def resume_writing(self) -> None:
        self.is_writable.set()
        asyncio.get_running_loop().call_soon(self._advance)

    @property
    def has_more_requests(self) -> bool:
        """Behind the one that is being answered."""
        return len(self._exchanges) > 1

    def close_if_idle(self, since: float) -> None:
        if not self._exchanges and self._active_at <= since:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._silent_bytes += (size := len(data))
        while data and not self._refusal:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._refuse(_TOO_LONG if self._header_bytes > MAX_HEADER_BYTES else "Invalid HTTP request received.")
        if self._silent_bytes > MAX_HEADER_BYTES:
            self._refuse(_TOO_LONG)
        if len(self._exchanges) > 1:
            self._ahead_bytes += size
            if self._ahead_bytes > _MAX_READ_AHEAD:
                self.transport.pause_reading()
        self._advance()

    def write(self, exchange: Exchange, data: bytes, is_last: bool) -> None:
        if exchange.is_over or self.transport.is_closing():
            return
        self.transport.write(data)
        if is_last:
            exchange.is_over, exchange.on_close, self._active_at = True, None, time.monotonic()
            self._exchanges.popleft()
            self.server.counters[_COUNTERS[exchange.status // 100]] += 1
            if not exchange.keeps_alive:
                self.transport.close()
            elif self._exchanges or self._refusal or self.server.is_stopping:
                asyncio.get_running_loop().call_soon(self._advance)

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value) + 4
        if self._header_bytes > MAX_HEADER_BYTES:
            raise ValueError(_TOO_LONG)  # It stops the parser.
        if not self._reading:  # A trailer would get past the checks that the headers have been through.
            self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        parser, server, self._silent_bytes = self._parser, self.server, 0
        self._header_bytes += len(self._target)
        if self._header_bytes > MAX_HEADER_BYTES or (method := parser.get_method().decode()) == "CONNECT":
            raise ValueError("The head is too long, or is for a proxy.")
        if parser.should_upgrade():
            return
        exchange = self._reading = Exchange(self, server.new_id(), method, self._target)
        exchange.keeps_alive = parser.should_keep_alive() and parser.get_http_version() != "1.0"
        headers, spelled = exchange.headers, exchange.spelled_headers
        for raw_name, raw_value in self._fields:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1").rstrip()
            headers[name.lower()] = value
            spelled[name] = f"{spelled[name]}, {value}" if name in spelled else value
        self._target, self._fields = b"", []
        self._exchanges.append(exchange)

    def on_body(self, chunk: bytes) -> None:
        exchange, self._silent_bytes = self._reading, 0
        assert exchange
        exchange.size += len(chunk)
        if exchange.is_over or exchange.size > self.server.max_body_bytes:
            exchange.chunks.clear()
            exchange.wake()
        else:
            exchange.chunks.append(chunk)

    def on_message_complete(self) -> None:
        exchange, self._reading, self._silent_bytes, self._header_bytes = self._reading, None, 0, 0
        if exchange:
            exchange.is_whole = True
            exchange.wake()

    def _advance(self) -> None:
        if self.transport.is_closing():
            return
        if self._ahead_bytes and len(self._exchanges) < 2:
            self._ahead_bytes = 0
            self.transport.resume_reading()
        if not self._exchanges:
            if self._refusal:
                self._end_with(b"400 Bad Request", self._refusal)
        elif not (first := self._exchanges[0]).has_begun and self.is_writable.is_set():
            if not first.is_whole:
                declared = int(first.headers.get("content-length", str(_SMALL_BYTES))[-_MAX_DIGITS:])
                if declared > self.server.max_body_bytes:
                    first.size = declared
                elif declared < _SMALL_BYTES and "expect" not in first.headers:
                    return
            first.has_begun = True
            self.server.handle(first)

    def _refuse(self, message: str) -> None:
        self._refusal = self._refusal or message
        if (faulty := self._reading) and not faulty.is_over:  # Its body will never be whole.
            self._give_up(self._exchanges.pop())
        elif faulty and faulty.status:  # It has had its answer.
            self.transport.close()

    def _end_with(self, status: bytes, message: str) -> int:
        """Returns how many bytes it has sent."""
        head = b"HTTP/1.1 %b\r\ncontent-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
        self.transport.write(answer := head % (status, len(message)) + message.encode())
        self.transport.close()
        return len(answer)

    def _give_up(self, exchange: Exchange) -> None:
        exchange.is_over = True
        exchange.wake()
        if exchange.on_close:
            exchange.on_close()

    def _new_parser(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # Ignored, so the first is answered.

    def _decline_upgrade(self) -> bytes:
        """The head without its offer to upgrade, which Java's client makes, and after which the parser skips a body."""
        start = b"%s %s HTTP/%s" % (self._parser.get_method(), self._target, self._parser.get_http_version().encode())
        kept = [b"%s: %s" % field for field in self._fields if field[0].lower() != b"upgrade"]
        self._target, self._fields = b"", []
        self._new_parser()  # The old one takes nothing more after `Connection: close`.
        return b"\r\n".join([start, *kept, b"", b""])
