"""Networks of a test's own, which reach nothing else, and what crosses them."""

import contextlib
import ctypes
import os
import socket
import subprocess
import threading
from typing import NamedTuple

import pytest

_CLONE_NEWNET, _ALL_PROTOCOLS, _FORCE_BUFFER_SIZE = 0x40000000, 3, 33
_OWN_NETWORK = "/proc/thread-self/ns/net"
_LIBC = ctypes.CDLL(None)


def _ip(command, **options):
    subprocess.run(["ip", *command.split()], check=True, **options)


@contextlib.contextmanager
def _returning():
    with open(_OWN_NETWORK) as home:
        try:
            yield
        finally:
            is_home = os.stat(_OWN_NETWORK).st_ino == os.fstat(home.fileno()).st_ino
            assert is_home or _LIBC.setns(home.fileno(), _CLONE_NEWNET) == 0


@contextlib.contextmanager
def only_loopback():
    """Puts this thread, and all that it starts, in a network that has nothing else. Gives whether that is allowed."""
    with _returning():
        if is_private := _LIBC.unshare(_CLONE_NEWNET) == 0:
            _ip("link set lo up")
        yield is_private


class Machine(NamedTuple):
    network: int  # A file descriptor.
    interface: str
    address: str

    @contextlib.contextmanager
    def entered(self):
        with _returning():
            assert _LIBC.setns(self.network, _CLONE_NEWNET) == 0
            yield


@contextlib.contextmanager
def two_machines():
    """Joined by one cable. This thread is on the first."""
    with contextlib.ExitStack() as stack:
        machines = []
        for number in 2, 1:
            if not stack.enter_context(only_loopback()):
                pytest.skip("This user may not make network namespaces.")
            network = stack.enter_context(open(_OWN_NETWORK)).fileno()
            machines.insert(0, Machine(network, f"cable{number}", f"10.9.0.{number}"))
        far = machines[1].network
        _ip(f"link add cable1 type veth peer name cable2 netns /proc/self/fd/{far}", pass_fds=[far])
        for machine in machines:
            with machine.entered():
                _ip(f"address add {machine.address}/24 dev {machine.interface}")
                _ip(f"link set {machine.interface} up")
        yield machines


@contextlib.contextmanager
def captured(interface):
    """Gives the bytes of all packets, in both directions. They are complete once it has ended."""
    traffic, is_over = bytearray(), threading.Event()
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS)) as tap:
        with contextlib.suppress(PermissionError):
            tap.setsockopt(socket.SOL_SOCKET, _FORCE_BUFFER_SIZE, 64 << 20)
        tap.bind((interface, 0))
        tap.settimeout(0.05)

        def read():
            while True:
                try:
                    traffic.extend(tap.recv(1 << 17))
                except TimeoutError:
                    if is_over.is_set():
                        return

        (reader := threading.Thread(target=read)).start()
        try:
            yield traffic
        finally:
            is_over.set()
            reader.join()
