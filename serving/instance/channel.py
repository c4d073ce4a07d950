"""An instance's connection to its model server."""

import mmap
import os
import select
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

from ..model_server.hardware.cgroups import cpu_quota
from ..transport import wire
from ..transport.framing import Decoder, Message, encode

# Waking a core that has gone idle takes as long as a small model does. So while lone requests come this often, we stay
# awake. After a batch of several, the core is better left to those who answer them.
_AWAKE_SECONDS = 0.001


class Channel:
    def __init__(self, address: str) -> None:
        if address.isdecimal():
            self.socket = socket.socket(fileno=int(address))
        else:
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.connect(address)
        self.socket.setblocking(True)
        self.socket.set_inheritable(False)
        _, (memory_descriptor,), _, _ = socket.recv_fds(self.socket, 1, 1)
        self._shared = mmap.mmap(memory_descriptor, wire.SHARED_BYTES)
        self.ledger = wire.Ledger(memory_descriptor)
        os.close(memory_descriptor)
        self._decoder = Decoder(wire.ToInstance, self._shared)
        self._messages: deque[tuple[Any, bool]] = deque()
        self._may_share = False
        self._sending = threading.Lock()  # A handler may stream from threads of its own.
        self._readable = select.poll()
        self._readable.register(self.socket, select.POLLIN)
        self.may_stay_awake = cpu_quota(Path("/")) is None  # It would use a quota up.
        self._is_in_demand = False

    def receive(self) -> Any:
        """None once the server has hung up."""
        while not self._messages:
            deadline = time.perf_counter() + _AWAKE_SECONDS
            while self._is_in_demand and not self._readable.poll(0) and time.perf_counter() < deadline:
                os.sched_yield()
            if not (data := self.socket.recv(1 << 16)):
                return None
            self._is_in_demand = self.may_stay_awake and time.perf_counter() < deadline
            self._messages += self._decoder.feed(data)
        message, self._may_share = self._messages.popleft()
        self._is_in_demand &= type(message) is wire.Batch and len(message.requests) == 1
        return message

    def has_message(self) -> bool:
        return bool(self._messages or self._readable.poll(0))

    def send(self, message: Message, is_last: bool = False) -> None:
        """Only a batch's last message may use the shared memory: nothing tells us when an earlier one has been read."""
        with self._sending:
            self.socket.sendall(encode(message, self._shared if is_last and self._may_share else None))
