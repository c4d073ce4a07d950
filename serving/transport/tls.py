"""Links between processes: TLS 1.3, with a certificate on each side.

`python -m benchmarks.serving.transport` measures this beside gRPC's streams.
"""

import asyncio
import functools
import logging
import socket
import ssl
from collections.abc import Awaitable
from importlib import metadata
from typing import Any

import msgspec

from .credentials import Credentials
from .framing import Decoder, encode
from .link import Endpoint, Link
from .messages import VERSION, ClusterMessage
from .records import Address

log = logging.getLogger("torchkiln.serve")

PROTOCOL = f"torchkiln {metadata.version('torchkiln')}, protocol {VERSION}"  # Agreed on in the handshake, by ALPN.
_HANDSHAKE_SECONDS = 30
# A machine that is cut off sends no reset. These end the connection after about ten seconds.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}


class TlsNetwork:
    def __init__(self, credentials: Credentials) -> None:
        self._client, self._server = credentials.context(is_server=False), credentials.context(is_server=True)
        for context in self._client, self._server:
            context.set_alpn_protocols([PROTOCOL])

    def dial(self, address: Address, endpoint: Endpoint) -> Link:
        link, loop = _TlsLink(endpoint), asyncio.get_running_loop()
        link.spawn(link.shake_hands(loop.create_connection(lambda: link, *address, ssl=self._client)))
        return link

    async def serve(self, listener: socket.socket, endpoint: Endpoint) -> None:
        """Until it is cancelled. `create_server` would not say why it has refused a peer."""
        loop = asyncio.get_running_loop()

        async def admit(link: _TlsLink, connection: socket.socket, host: str) -> None:
            await link.shake_hands(loop.connect_accepted_socket(lambda: link, connection, ssl=self._server))
            if link.is_stranger:
                _warn_once(f"A connection from {host} is refused: {link.trouble}.")

        listener.setblocking(False)
        while True:
            try:
                connection, (host, *_) = await loop.sock_accept(listener)
            except OSError as error:  # As when no file descriptor is left.
                _warn_once(f"A connection cannot be accepted: {error.strerror}.")
                await asyncio.sleep(0.1)
            else:
                link = _TlsLink(endpoint)
                link.spawn(admit(link, connection, host))


def _agreed_protocol(transport: Any) -> str | None:
    return transport.get_extra_info("ssl_object").selected_alpn_protocol()


@functools.lru_cache(1000)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class _TlsLink(Link, asyncio.Protocol):
    is_remote = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._transport: Any = None
        self._decoder, self._frames = Decoder(ClusterMessage), list[bytearray]()
        self._loop = asyncio.get_running_loop()

    async def shake_hands(self, connecting: Awaitable[Any]) -> None:
        try:
            await asyncio.wait_for(connecting, _HANDSHAKE_SECONDS)
        except ssl.SSLCertVerificationError:
            self._refuse("the other side has another secret")
        except ssl.SSLError as error:
            is_plain = error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
            self._refuse(f"the other side does not speak TLS, so it is not {PROTOCOL}" if is_plain else str(error))
        except OSError as error:
            self.close(str(error) or "it does not answer")

    def close(self, trouble: str = "the connection was closed") -> None:
        super().close(trouble)
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport, connection = transport, transport.get_extra_info("socket")
        if self.trouble or _agreed_protocol(transport) != PROTOCOL:
            return self._refuse(f"the other side is not {PROTOCOL}")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.open(self._send)

    def connection_lost(self, error: Exception | None) -> None:
        if self.is_open:  # Otherwise the handshake has failed, and says why.
            self.close(f"the connection was lost ({error})" if error else "the other side has closed the connection")

    def data_received(self, data: bytes) -> None:
        try:
            messages = self._decoder.feed(data) if self.is_open else []
        except msgspec.DecodeError as error:
            log.error("A message is not of %s: %s", PROTOCOL, error)
            return self._refuse(f"the other side is not {PROTOCOL}")
        for message, _ in messages:
            if self.is_open:
                self.receive(message)

    def _refuse(self, trouble: str) -> None:
        self.is_stranger = not self.trouble
        self.close(trouble)

    def _send(self, message: Any) -> None:
        """The messages of one turn of the loop share a TLS record and a system call."""
        if not self._frames:
            self._loop.call_soon(self._flush)
        self._frames.append(encode(message))

    def _flush(self) -> None:
        frames, self._frames = self._frames, []
        if frames and not self._transport.is_closing():
            self._transport.write(b"".join(frames) if len(frames) > 1 else frames[0])
