"""An instance's process, and the connection to it."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import psutil

from .. import wire

_EXIT_SECONDS = 5
_INSTANCE = f"{__name__.rsplit('.', 2)[0]}.instance"


class Process(asyncio.Protocol):
    """`on_message` gets None when the connection ends."""

    def __init__(self, folder: str, environment: dict[str, str], on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        self._transport: asyncio.Transport | None = None
        self._hung_up = asyncio.Event()
        self._is_dismissed = False
        self._socket, theirs = socket.socketpair()
        with theirs, _anonymous_file() as memory:
            memory.truncate(wire.SHARED_BYTES)
            self._shared = mmap.mmap(memory.fileno(), 0)
            descriptors = theirs.fileno(), memory.fileno()
            # -P keeps the model's files from shadowing our imports. A session of its own keeps Ctrl-C from it.
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", _INSTANCE, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                cwd=folder,
                env=environment,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._decoder = wire.Decoder(self._shared)
        self.pid = self._popen.pid
        self._status = psutil.Process(self.pid)

    async def run(self, first_message: object) -> str:
        """Until the process has ended. Returns how it did."""
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        self.send(first_message)
        await self._hung_up.wait()
        deadline = loop.time() + (_EXIT_SECONDS if self._is_dismissed else 0.5)
        while self.is_alive and loop.time() < deadline:
            await asyncio.sleep(0.01)
        self.kill()
        while (code := self._popen.poll()) is None:
            await asyncio.sleep(0.01)
        self._transport.abort()
        self._shared.close()
        return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"

    def send(self, message: object, may_share: bool = False) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(wire.encode(message, self._shared if may_share else None))

    def dismiss(self) -> None:
        """It exits by itself once it finds the connection closed."""
        self._is_dismissed = True
        if self._transport:
            self._transport.close()

    def kill(self) -> None:
        """With whatever it has started. Until it is reaped, its number cannot have gone to another process."""
        if self._popen.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._hung_up.set()

    @property
    def is_alive(self) -> bool:
        return self._popen.returncode is None and self._status.status() != psutil.STATUS_ZOMBIE

    @property
    def resident_bytes(self) -> int:
        return self._status.memory_info().rss if self.is_alive else 0

    def data_received(self, data: bytes) -> None:
        for message, _ in self._decoder.feed(data):
            self._on_message(message)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._hung_up.is_set():
            self._hung_up.set()
            self._on_message(None)


def _anonymous_file() -> Any:
    """On Linux not in /dev/shm, which containers keep small."""
    return open(os.memfd_create("kiln"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()
