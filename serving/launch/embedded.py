"""A cluster of one: the master and a model server in the router's own process, with calls in place of messages."""

import asyncio
import os

from ..master.fleet import ClusterConfig
from ..master.service import MasterService
from ..metrics import HOST, MetricStore
from ..model_server.hardware.gpus import read_gpus, visible_devices
from ..model_server.hardware.topology import read_topology
from ..model_server.server import ServerConfig
from ..model_server.service import Identity, ModelServerService
from ..transport.link import LocalNetwork
from ..transport.records import Address

_NAME, _SERVER = "local", ("server", 0)


class EmbeddedCluster:
    """It is its own master's fleet."""

    address = "master", 0

    def __init__(self, config: ClusterConfig, metrics: MetricStore) -> None:
        if gpus := read_gpus():
            os.environ.update(visible_devices(gpus))
        self.network, settings = LocalNetwork(), config.settings
        identity = Identity(_NAME, HOST, read_topology(max_gpus=settings.number_of_gpu))
        self._server = ModelServerService(identity, ServerConfig.of(settings), self.network, metrics)
        self._master = MasterService(config, self.network, self)

    async def run(self) -> None:
        await asyncio.gather(self._server.run(), self._run_master())

    async def stop(self, cut_short: asyncio.Event) -> None:
        await self._master.stop(cut_short)

    async def members(self) -> dict[str, Address | None]:
        return {_NAME: _SERVER}

    async def close(self) -> None:
        """The server ends with the process."""

    async def _run_master(self) -> None:
        self.network.listen(_SERVER, self._server)
        await self._master.start()
        self.network.listen(self.address, self._master)
        await self._master.scheduler.run()
