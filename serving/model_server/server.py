"""The pools of one model server, and the division of its cores between them."""

import asyncio
import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..config.server import Isolation, ServerSettings
from ..metrics import MetricStore, Series, model_labels
from ..transport.records import Deployment, Key, PoolStatus
from .hardware.memory import MemoryGroups
from .hardware.shares import divide, share_out
from .hardware.topology import Topology, pin
from .pool import Pool

log = logging.getLogger("torchkiln.serve")

_CHECK_SECONDS = 0.1
MEMORY_SHARE = 0.9  # Without a limit of its own, an instance is stopped before it takes the machine down.


class ServerConfig(NamedTuple):
    """The settings that a model server starts with. They hold no secret, since Ray may carry them."""

    task_affinity_isolation: Isolation
    batch_op_scheduling: bool
    number_of_gpu: int | None
    unregister_model_timeout: float
    max_unpacked_size: int

    @classmethod
    def of(cls, settings: ServerSettings) -> "ServerConfig":
        return cls(**settings.model_dump(include=set(cls._fields)))


class ModelServer:
    def __init__(self, topology: Topology, config: ServerConfig, metrics: MetricStore) -> None:
        """Pins this process to the cores for communication."""
        self.topology, self.division = topology, divide(topology, config.task_affinity_isolation)
        if self.division.remark:
            log.warning("%s", self.division.remark)
        pin(os.getpid(), self.division.communication)
        self.pools: dict[Key, Pool] = {}
        self.changed = asyncio.Event()  # A pool may have, and each check sets it too.
        self._config, self._metrics, self._groups = config, metrics, MemoryGroups()
        self._is_crowded = False
        metrics.probes.append(self._gauges)

    def deploy(self, *deployments: Deployment) -> None:
        """Adds models, or changes their instances. Models that come together share out the cores together."""
        for each in deployments:
            if each.key not in self.pools:
                self.pools[each.key] = Pool(each, self._groups, self._metrics, self.changed)
            elif each != self.pools[each.key].deployment:
                self.pools[each.key].update(each)
        self._rearrange()

    async def remove(self, pool: Pool, drain_seconds: float) -> None:
        settings, deadline = pool.deployment.settings.with_workers(0, 0), time.monotonic() + drain_seconds
        pool.update(dataclasses.replace(pool.deployment, settings=settings, slots=()))
        pool.reconcile()
        while pool.workers.instances or pool.waiting:
            if time.monotonic() > deadline:
                pool.abort()
            await asyncio.sleep(0.02)
        self.pools.pop(pool.deployment.key, None)
        self._rearrange()

    async def close(self, drain_seconds: float) -> None:
        await asyncio.gather(*(self.remove(pool, drain_seconds) for pool in self.pools.values()))

    def statuses(self, only: Key | None = None) -> dict[Key, PoolStatus]:
        return {key: pool.status() for key, pool in self.pools.items() if only in (None, key)}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for pool in self.pools.values():
                pool.check(time.monotonic(), int(MEMORY_SHARE * self.topology.memory))
            self.changed.set()

    def _rearrange(self) -> None:
        """Each model holds a share for each worker that it may have, so that scaling by load moves nobody."""
        wishes = {
            pool: [1 if self._config.batch_op_scheduling else settings.kiln.cores] * settings.max_workers
            for pool in self.pools.values()
            for settings in [pool.deployment.settings]
        }
        flat, cores = [wish for own in wishes.values() for wish in own], len(self.division.compute)
        was_crowded, self._is_crowded = self._is_crowded, sum(wish or 1 for wish in flat) > cores
        if self._is_crowded and not was_crowded and not self.topology.gpus:
            log.warning("The models' workers want more than the %d cores, and will share them.", cores)
        shares = iter(share_out(self.division, flat))
        for pool, own in wishes.items():
            # A model on its way to no workers keeps a share for the one that drains its queue.
            pool.workers.shares = list(itertools.islice(shares, len(own))) or pool.workers.shares
            pool.reconcile()
        self.changed.set()

    def _gauges(self) -> Iterator[tuple[Series, float]]:
        for key, pool in self.pools.items():
            labels, workers = model_labels(*key), pool.workers
            yield ("kiln_workers_ready", labels), len(workers.ready)
            yield ("kiln_queue_length", labels), pool.waiting
            yield ("kiln_worker_memory_bytes", labels), sum(each.process.resident_bytes for each in workers.instances)
