"""A TCP connection between two processes of a cluster: messages, and calls that return."""

import asyncio
import hmac
import itertools
import logging
import pickle
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from importlib import metadata
from types import MappingProxyType
from typing import Any, NamedTuple, Self, cast

from ..errors import ServingError, Unavailable

log = logging.getLogger("torchkiln.serve")

Address = tuple[str, int]
Methods = Mapping[str, Callable[..., Awaitable[Any]]]

_RELEASE = metadata.version("torchkiln").encode()
_HELLO = struct.Struct("32s32s")  # The release, and a challenge.
_PROOF_BYTES = 32
_SIZE = struct.Struct("<Q")
_PATIENCE_SECONDS = 30  # For the other side to prove itself.
# A machine that is cut off sends no reset. These end the connection after about ten seconds.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 10_000}


class LinkClosed(Unavailable):
    pass


class _Call(NamedTuple):
    number: int
    method: str
    arguments: tuple[Any, ...]


class _Return(NamedTuple):
    number: int
    value: Any
    error: ServingError | None


def listen(address: Address) -> socket.socket:
    return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET, backlog=2048)


class Link(asyncio.Protocol):
    """Messages are pickles, so none is read or sent until the other side has shown that it knows the secret."""

    def __init__(
        self,
        secret: str,
        on_message: Callable[["Link", Any], None] = lambda link, message: None,
        on_close: Callable[["Link"], None] = lambda link: None,
        methods: Methods = MappingProxyType({}),
    ) -> None:
        self.is_open = False
        self.is_stranger = False  # The other side has answered, and is not of this cluster.
        self.trouble: str | None = None  # Why it has closed.
        self._secret, self._on_message, self._on_close, self._methods = secret, on_message, on_close, methods
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._has_dialled = False
        self._challenge, self._their_challenge = secrets.token_bytes(32), b""
        self._buffer = bytearray()
        self._unsent: list[bytes] = []
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._deadline = self._loop.call_later(_PATIENCE_SECONDS, self.close, "it does not answer")

    def dial(self, address: Address) -> Self:
        """Returns at once. What is sent meanwhile waits."""

        async def connect() -> None:
            try:
                await self._loop.create_connection(lambda: self, *address)
            except OSError as error:
                self.close(error.strerror or str(error))

        self._has_dialled = True
        self._spawn(connect())
        return self

    def send(self, message: object) -> None:
        if self.trouble:
            return
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if not (self.is_open and self._transport):
            self._unsent += _SIZE.pack(len(data)), data
        elif not self._transport.is_closing():
            self._transport.writelines((_SIZE.pack(len(data)), data))

    async def call(self, method: str, *arguments: Any) -> Any:
        """The other side's method gets its link and the arguments."""
        if self.trouble:
            raise LinkClosed(self.trouble)
        self._calls[number := next(self._numbers)] = answer = self._loop.create_future()
        self.send(_Call(number, method, arguments))
        try:
            return await answer
        finally:
            del self._calls[number]

    def close(self, trouble: str = "the connection was closed") -> None:
        if self.trouble:
            return
        self.is_open, self.trouble = False, trouble
        self._deadline.cancel()
        if self._transport:
            self._transport.abort()
        for answer in self._calls.values():
            if not answer.done():
                answer.set_exception(LinkClosed(trouble))
        self._on_close(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.trouble:
            return self._transport.abort()
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._transport.write(_HELLO.pack(_RELEASE, self._challenge))

    def connection_lost(self, error: Exception | None) -> None:
        self.close(f"the connection was lost ({error})" if error else "the other side has closed the connection")

    def data_received(self, data: bytes) -> None:
        buffer, position = self._buffer, 0
        buffer += data
        if not self.is_open:
            self._shake_hands()
        while self.is_open and len(buffer) >= (start := position + _SIZE.size):
            if (end := start + _SIZE.unpack_from(buffer, position)[0]) > len(buffer):
                break
            message, position = pickle.loads(buffer[start:end]), end
            if type(message) is _Call:
                self._spawn(self._answer(message))
            elif type(message) is _Return:
                self._return(message)
            else:
                self._on_message(self, message)
        del buffer[:position]

    def _shake_hands(self) -> None:
        assert self._transport
        buffer = self._buffer
        if not self._their_challenge and len(buffer) >= _HELLO.size:
            release, self._their_challenge = _HELLO.unpack_from(buffer)
            del buffer[: _HELLO.size]
            if release.rstrip(b"\0") != _RELEASE:
                self.is_stranger = True
                return self.close(f"the other side is not torchkiln {_RELEASE.decode()}")
            self._transport.write(self._proof(self._has_dialled, self._their_challenge, self._challenge))
        if self._their_challenge and len(buffer) >= _PROOF_BYTES:
            expected = self._proof(not self._has_dialled, self._challenge, self._their_challenge)
            if not hmac.compare_digest(buffer[:_PROOF_BYTES], expected):
                self.is_stranger = True
                self._loop.call_soon(self.close, "the other side has another secret")  # Once our proof has gone out.
                return self._transport.pause_reading()
            del buffer[:_PROOF_BYTES]
            self._deadline.cancel()
            self._transport.writelines(self._unsent)
            self.is_open, self._unsent = True, []

    def _proof(self, is_caller: bool, *challenges: bytes) -> bytes:
        """With the side's role in it, or a stranger could hand one of our proofs back to us."""
        return hmac.digest(self._secret.encode(), b"".join([bytes([is_caller]), *challenges]), "sha256")

    async def _answer(self, call: _Call) -> None:
        try:
            self.send(_Return(call.number, await self._methods[call.method](self, *call.arguments), None))
        except ServingError as error:
            self.send(_Return(call.number, None, error))
        except Exception as error:  # A fault of ours. The caller must hear of it, or it would wait for ever.
            log.exception("The call %r has failed.", call.method)
            self.send(_Return(call.number, None, ServingError(f"{type(error).__name__}: {error}")))

    def _return(self, result: _Return) -> None:
        if (answer := self._calls.get(result.number)) and not answer.done():
            if result.error:
                answer.set_exception(result.error)
            else:
                answer.set_result(result.value)

    def _spawn(self, work: Any) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)
