"""`--servers N`: model servers as processes of this machine."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from ..master.fleet import ClusterConfig
from ..metrics import HOST
from ..model_server.hardware.gpus import visible_devices
from ..model_server.hardware.slices import slice_machine
from ..model_server.hardware.topology import read_topology
from ..model_server.server import ServerConfig
from ..model_server.service import Identity
from ..transport.credentials import Authority
from ..transport.framing import pack
from ..transport.records import Address
from ..transport.sockets import listen

log = logging.getLogger("torchkiln.serve")

_RESTART_SECONDS = 1
_EXIT_SECONDS = 2


@dataclasses.dataclass
class _Member:
    process: psutil.Process
    port: int
    started: float = dataclasses.field(default_factory=time.monotonic)

    @property
    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE:
                return True
            if isinstance(self.process, psutil.Popen):
                self.process.poll()
        return False


class LocalFleet:
    def __init__(self, config: ClusterConfig, authority: Authority) -> None:
        settings = config.settings
        self._config, self._authority, self._host = config, authority, settings.master_address[0]
        count = settings.servers if isinstance(settings.servers, int) else None
        slices = slice_machine(read_topology(max_gpus=settings.number_of_gpu), count)
        self._identities = [Identity(f"server-{n}", HOST, each, len(slices)) for n, each in enumerate(slices)]
        self._members: dict[str, _Member] = {}
        for identity in self._identities:
            with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
                pid, created, port = json.loads(self._record(identity.name).read_text())
                if (process := psutil.Process(pid)).create_time() == created:  # Or the number has gone to another.
                    self._members[identity.name] = _Member(process, port)

    async def members(self) -> dict[str, Address | None]:
        for identity in self._identities:
            member = self._members.get(identity.name)
            if not member or (not member.is_alive and time.monotonic() - member.started > _RESTART_SECONDS):
                if member:
                    log.warning("%s has died, and is started again.", identity.name)
                self._members[identity.name] = self._start(identity)
        return {name: (self._host, member.port) for name, member in self._members.items()}

    async def close(self) -> None:
        processes = [member.process for member in self._members.values() if member.is_alive]
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(member.is_alive for member in self._members.values()) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _record(self, name: str) -> Path:
        return self._config.scratch / f"{name}.json"

    def _start(self, identity: Identity) -> _Member:
        with listen((self._host, 0)) as listener:
            process = psutil.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.server_process", str(listener.fileno())],
                stdin=subprocess.PIPE,
                env=os.environ | visible_devices(identity.topology.gpus),
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            port = listener.getsockname()[1]
        partial = self._record("partial")
        partial.write_text(json.dumps([process.pid, process.create_time(), port]))
        partial.replace(self._record(identity.name))
        config = ServerConfig.of(self._config.settings)
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(pack((identity, config, self._authority.new_credentials())))
        return _Member(process, port)
