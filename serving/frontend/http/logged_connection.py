"""A connection that writes the access log. It is a class of its own, so that a server without that log pays nothing."""

import dataclasses
import time
from typing import Any

from ...config.server import host_and_port
from ...transport.wire import CLIENT_LEFT
from ..access_log import AccessLog, End
from .connection import Connection, HttpServer
from .exchange import Exchange


@dataclasses.dataclass(slots=True)
class _Progress:
    began: float
    sent_bytes: int = 0


class LoggedConnection(Connection):
    _has_logged_refusal = False

    def __init__(self, server: HttpServer, access_log: AccessLog) -> None:
        super().__init__(server)
        self._access_log = access_log
        self._unlogged: dict[Exchange, _Progress] = {}

    def connection_made(self, transport: Any) -> None:
        peer = transport.get_extra_info("peername")
        self._client = host_and_port(*peer[:2]) if isinstance(peer, tuple) else "-"
        super().connection_made(transport)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self._reading:
            self._unlogged[self._reading] = _Progress(time.monotonic())

    def write(self, exchange: Exchange, data: bytes, is_last: bool) -> None:
        if not (exchange.is_over or self.transport.is_closing()):
            self._unlogged[exchange].sent_bytes += len(data)
            super().write(exchange, data, is_last)
            if is_last:
                self._record(exchange, exchange.status, "complete")

    def _give_up(self, exchange: Exchange) -> None:
        status = exchange.status if self._unlogged[exchange].sent_bytes else 0
        if not self.transport.is_closing() and self._refusal:  # Its body is malformed.
            self._has_logged_refusal = True
            self._record(exchange, status or 400, "broken off")
        elif self.is_broken_off:
            self._record(exchange, status or 503, "broken off")
        else:
            self._record(exchange, status or CLIENT_LEFT.status, "client left")
        super()._give_up(exchange)

    def _end_with(self, status: bytes, message: str) -> int:
        size = super()._end_with(status, message)
        if not self._has_logged_refusal:
            self._access_log.record(self._client, "-", b"-", int(status[:3]), size, time.monotonic(), "-", "complete")
        return size

    def _record(self, exchange: Exchange, status: int, end: End) -> None:
        progress, (path, _) = self._unlogged.pop(exchange), exchange.path_and_query()
        self._access_log.record(
            self._client, exchange.method, path, status, progress.sent_bytes, progress.began, exchange.shown_id, end
        )
