"""An instance's process, and the connection to it."""

import asyncio
import contextlib
import fcntl
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import msgspec
import psutil

from ..transport import wire
from ..transport.framing import Decoder, Message, encode
from ..transport.records import Deployment
from .launcher import instance_command

_EXIT_SECONDS = 5
MAX_BATCHES = 16  # That an instance may hold at once.


class Process(asyncio.Protocol):
    """`on_message` gets None when the connection ends, and the error for what is no message."""

    def __init__(
        self,
        deployment: Deployment,
        launch: wire.Launch,
        environment: dict[str, str],
        on_message: Callable[[Any], None],
    ) -> None:
        self._on_message = on_message
        self._transport: asyncio.Transport | None = None
        self._hung_up = asyncio.Event()
        self._is_dismissed = False
        self._ledger_bytes = MAX_BATCHES * max(launch.recipe.batch_size, launch.concurrency) * wire.Ledger.SLOT_BYTES
        self._max_bytes = launch.recipe.batch_size * launch.recipe.max_response_size + wire.SHARED_BYTES
        self.ledger: wire.Ledger | None = None  # It outlives the process, so its owner closes it.
        self._has_launcher = bool(deployment.settings.kiln.launcher)
        with contextlib.ExitStack() as resources, contextlib.ExitStack() as theirs:
            if self._has_launcher:  # Few launchers pass a file descriptor on, but all can show a path.
                address = f"{resources.enter_context(tempfile.TemporaryDirectory(prefix='kiln-'))}/socket"
                self._socket, inherited = socket.create_server(address, family=socket.AF_UNIX), []
            else:
                self._socket, other_end = socket.socketpair()
                address, inherited = str(theirs.enter_context(other_end).fileno()), [other_end.fileno()]
            resources.enter_context(self._socket)
            self._popen = subprocess.Popen(
                instance_command(deployment, launch, address),
                stdin=subprocess.DEVNULL,
                cwd=deployment.working_folder,
                env=environment,
                pass_fds=inherited,
                start_new_session=True,  # Keeps Ctrl-C from it.
            )
            self._resources = resources.pop_all()
        self._child = self._instance = psutil.Process(self._popen.pid)

    @property
    def pid(self) -> int:
        """The instance's own, once it has called in from under a launcher."""
        return self._instance.pid

    async def run(self, first_message: Message) -> str:
        """Until the process has ended. Returns how it did."""
        loop = asyncio.get_running_loop()
        with self._resources:
            if connection := await self._accept() if self._has_launcher else self._socket:
                self._share_memory(connection)
                self._transport, _ = await loop.create_unix_connection(lambda: self, sock=connection)
                self._resources.callback(self._transport.abort)
                self.send(first_message)
                await self._hung_up.wait()
            deadline = loop.time() + (_EXIT_SECONDS if self._is_dismissed else 0.5)
            while self.is_alive and loop.time() < deadline:
                await asyncio.sleep(0.01)
            self.kill()
            while (code := self._popen.poll()) is None:
                await asyncio.sleep(0.01)
        return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"

    async def _accept(self) -> socket.socket | None:
        self._socket.setblocking(False)
        while not self._hung_up.is_set():
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                await asyncio.sleep(0.01)
                continue
            if hasattr(socket, "SO_PEERCRED"):
                pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                with contextlib.suppress(psutil.NoSuchProcess):  # It is 0 from a namespace that we cannot see into.
                    self._instance = psutil.Process(pid) if pid else self._child
            return connection
        return None

    def _share_memory(self, connection: socket.socket) -> None:
        with _anonymous_file(wire.SHARED_BYTES + self._ledger_bytes) as memory:
            self._shared = self._resources.enter_context(mmap.mmap(memory.fileno(), wire.SHARED_BYTES))
            self.ledger = wire.Ledger(memory.fileno())
            with contextlib.suppress(ConnectionError):  # It has died already, which the transport will find.
                socket.send_fds(connection, [b"m"], [memory.fileno()])
        self._decoder = Decoder(wire.FromInstance, self._shared, self._max_bytes)

    def send(self, message: Message, may_share: bool = False) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(encode(message, self._shared if may_share else None))

    def dismiss(self) -> None:
        """It exits by itself once it finds the connection closed."""
        self._is_dismissed = True
        if self._transport:
            self._transport.close()

    def kill(self) -> None:
        """With whatever it has started. Until it is reaped, its number cannot have gone to another process."""
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
        if self._instance is not self._child:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # Then the hang-up ends it.
                self._instance.kill()
        self._hung_up.set()

    @property
    def is_alive(self) -> bool:
        return self._popen.returncode is None and self._child.status() != psutil.STATUS_ZOMBIE

    @property
    def resident_bytes(self) -> int:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            return self._instance.memory_info().rss if self.is_alive else 0
        return 0

    def data_received(self, data: bytes) -> None:
        try:
            messages = self._decoder.feed(data)
        except (msgspec.DecodeError, UnicodeError) as error:
            assert self._transport
            self._transport.abort()
            messages = [(error, False)]
        for message, _ in messages:
            self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._hung_up.is_set():
            self._hung_up.set()
            self._on_message(None)


def _anonymous_file(size: int) -> Any:
    """On Linux not in /dev/shm, which containers keep small. If a handler could shrink it, we would get SIGBUS."""
    if sys.platform != "linux":
        (file := tempfile.TemporaryFile()).truncate(size)  # noqa: SIM115
        return file
    os.ftruncate(descriptor := os.memfd_create("kiln", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return open(descriptor, "r+b")
