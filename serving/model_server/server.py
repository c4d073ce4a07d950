"""The pools on one machine, and the division of that machine between them."""

import asyncio
import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Iterator

from ..config.server import ServerSettings
from ..errors import InvalidModel
from ..hardware.memory import MemoryGroups
from ..hardware.shares import divide, share_out
from ..hardware.topology import Topology, pin
from ..metrics import MetricStore, Series, model_labels
from .deployment import Deployment, Key
from .job import Job
from .pool import Pool
from .status import Status

log = logging.getLogger("torchkiln.serve")

_CHECK_SECONDS = 0.1
MEMORY_SHARE = 0.9  # Without a limit of its own, an instance is stopped before it takes the machine down.


class ModelServer:
    def __init__(self, topology: Topology, settings: ServerSettings, metrics: MetricStore) -> None:
        """Pins this process to the cores for communication."""
        self.topology, self.division = topology, divide(topology, settings.task_affinity_isolation)
        if self.division.remark:
            log.warning("%s", self.division.remark)
        pin(os.getpid(), self.division.communication)
        self.pools: dict[Key, Pool] = {}
        self._settings, self._metrics = settings, metrics
        self._groups = MemoryGroups()
        self._is_crowded = False
        metrics.probes.append(self._gauges)

    def default_workers(self, models: int, is_lone_handler: bool) -> int:
        cores = self.division.most_threads
        if self._settings.batch_op_scheduling:
            return max(1, cores // models)
        return 1 if is_lone_handler else len(self.topology.gpus) or cores

    def check(self, deployment: Deployment) -> None:
        self._gpus_for(deployment)

    def deploy(self, *deployments: Deployment) -> None:
        """Adds models, or changes their number of workers. Models that come together are placed together."""
        gpus = [self._gpus_for(each) for each in deployments]
        for deployment, own_gpus in zip(deployments, gpus):
            if deployment.key in self.pools:
                self.pools[deployment.key].update(deployment)
            else:
                self.pools[deployment.key] = Pool(deployment, own_gpus, self._groups, self._metrics)
        self._rearrange()

    async def settled(self, key: Key) -> None:
        if key in self.pools:
            await self.pools[key].settled()

    async def remove(self, key: Key, drain_seconds: float) -> None:
        pool = self.pools[key]
        pool.update(dataclasses.replace(pool.deployment, settings=pool.deployment.settings.with_workers(0, 0)))
        pool.reconcile()
        deadline = time.monotonic() + drain_seconds
        while pool.crew.instances or pool.waiting:
            if time.monotonic() > deadline:
                pool.abort()
            await asyncio.sleep(0.02)
        self.pools.pop(key, None)
        self._rearrange()

    async def close(self, drain_seconds: float) -> None:
        await asyncio.gather(*(self.remove(key, drain_seconds) for key in self.pools))

    def abort(self) -> None:
        for pool in self.pools.values():
            pool.abort()

    def has_room(self, key: Key) -> bool:
        return self.pools[key].has_room()

    def submit(self, key: Key, job: Job) -> None:
        self.pools[key].submit(job)

    def readiness(self, key: Key) -> tuple[int, str | None]:
        return len(self.pools[key].crew.ready), self.pools[key].crew.load_error

    def statuses(self, only: Key | None = None) -> dict[Key, Status]:
        return {key: pool.status() for key, pool in self.pools.items() if only in (None, key)}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for pool in self.pools.values():
                pool.check(time.monotonic(), int(MEMORY_SHARE * self.topology.memory))

    def _gpus_for(self, deployment: Deployment) -> list[int]:
        settings, present = deployment.settings, range(len(self.topology.gpus))
        if settings.device_type == "cpu" or not present or deployment.seats is not None:
            return []
        if missing := set(settings.device_ids or ()) - set(present):
            raise InvalidModel(f"deviceIds names GPU {min(missing)}, and there are only {len(present)}.")
        return settings.device_ids or list(present)

    def _rearrange(self) -> None:
        """Each model holds a share for each worker that it may have, so that scaling by load moves nobody."""
        wishes = {
            pool: [1 if self._settings.batch_op_scheduling else settings.kiln.cores] * settings.max_workers
            for pool in self.pools.values()
            for settings in [pool.deployment.settings]
        }
        flat = [wish for own in wishes.values() for wish in own]
        was_crowded, self._is_crowded = self._is_crowded, sum(wish or 1 for wish in flat) > len(self.division.compute)
        if self._is_crowded and not was_crowded and not self.topology.gpus:
            log.warning(
                "The models' workers want more than the %d cores, and will share them.", len(self.division.compute)
            )
        shares = iter(share_out(self.division, flat))
        for pool, own in wishes.items():
            # A model on its way to no workers keeps a share for the one that drains its queue.
            pool.crew.shares = list(itertools.islice(shares, len(own))) or pool.crew.shares
            pool.reconcile()

    def _gauges(self) -> Iterator[tuple[Series, float]]:
        for key, pool in self.pools.items():
            labels = model_labels(*key)
            yield ("kiln_workers_ready", labels), len(pool.crew.ready)
            yield ("kiln_queue_length", labels), pool.waiting
            yield ("kiln_worker_memory_bytes", labels), sum(each.process.resident_bytes for each in pool.crew.instances)
