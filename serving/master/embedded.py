"""A master in one process with its router and its only model server."""

import os
from pathlib import Path

from prometheus_client import Metric

from ..config.server import ServerSettings
from ..errors import BadRequest
from ..hardware.health import devices_of
from ..metrics import HOST
from ..model_server.deployment import Key
from ..model_server.server import ModelServer
from .control import Control, Keys
from .master import Master
from .view import ModelView, ServerView, Survey, View

_NAME = "local"


class EmbeddedMaster(Master, Control):
    def __init__(self, settings: ServerSettings, server: ModelServer, scratch: Path) -> None:
        super().__init__(settings, server, scratch)
        self._server = server
        cores, topology = server.division.most_threads, server.topology
        self._view = ServerView(HOST, None, os.getpid(), "up", cores, topology.memory, tuple(devices_of(topology)))

    def readiness(self, key: Key) -> tuple[int, str | None]:
        return self._server.readiness(key)

    async def settled(self, key: Key) -> None:
        await self._server.settled(key)

    async def survey(self, only: Key | None = None) -> Survey:
        statuses = self._server.statuses(only)
        models = {
            key: ModelView(self._server.pools[key].target, {_NAME: len(status.ready)}, status.load_error)
            for key, status in statuses.items()
        }
        return Survey(View(os.getpid(), {_NAME: self._view}, models), True, {_NAME: statuses}, {})

    async def server_metrics(self) -> dict[str, list[Metric]]:
        return {}

    async def drain(self, server: str, is_drained: bool, wait: bool) -> None:
        raise BadRequest("There is no other server to move instances to. Start with --servers or --ray.")

    async def share_keys(self, keys: Keys) -> None:
        pass
