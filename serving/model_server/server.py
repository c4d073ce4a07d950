"""The pools on one machine, and the division of that machine between them."""

import asyncio
import dataclasses
import itertools
import logging
import time
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from ..errors import InvalidModel
from ..hardware.memory import MemoryGroups
from ..hardware.shares import Division, Share, share_out
from ..hardware.topology import Topology
from ..metrics import MetricStore, Series
from .deployment import Deployment, Key
from .job import Job
from .pool import Pool

log = logging.getLogger("torchkiln.serve")

_CHECK_SECONDS = 0.1
_MEMORY_SHARE = 0.9  # Without a limit of its own, an instance is stopped before it takes the machine down.


class WorkerStatus(NamedTuple):
    number: int
    pid: int
    state: str
    started: datetime
    resident_bytes: int
    gpu: int | None
    share: Share


class Status(NamedTuple):
    workers: list[WorkerStatus]
    waiting: int
    load_error: str | None


class ModelServer:
    def __init__(self, topology: Topology, division: Division, one_core_each: bool, metrics: MetricStore) -> None:
        self.topology, self.division = topology, division
        self._one_core_each, self._metrics = one_core_each, metrics
        self._groups = MemoryGroups()
        self._pools: dict[Key, Pool] = {}
        self._is_crowded = False
        metrics.probes.append(self._gauges)

    def deploy(self, *deployments: Deployment) -> None:
        """Adds models, or changes their number of workers. Models that come together are placed together."""
        gpus = [self.gpus_for(each) for each in deployments]
        for deployment, own_gpus in zip(deployments, gpus):
            if deployment.key in self._pools:
                self._pools[deployment.key].update(deployment)
            else:
                self._pools[deployment.key] = Pool(deployment, own_gpus, self._groups, self._metrics)
        self._rearrange()

    async def settled(self, key: Key) -> None:
        if key in self._pools:
            await self._pools[key].settled()

    async def remove(self, key: Key, drain_seconds: float) -> None:
        pool = self._pools[key]
        stopped = pool.deployment.settings.model_copy(update={"min_workers": 0, "max_workers": 0})
        pool.update(dataclasses.replace(pool.deployment, settings=stopped))
        pool.reconcile()
        deadline = time.monotonic() + drain_seconds
        while pool.crew.instances or pool.waiting:
            if time.monotonic() > deadline:
                pool.abort()
            await asyncio.sleep(0.02)
        self._pools.pop(key, None)
        self._rearrange()

    async def close(self, drain_seconds: float) -> None:
        await asyncio.gather(*(self.remove(key, drain_seconds) for key in self._pools))

    def abort(self) -> None:
        for pool in self._pools.values():
            pool.abort()

    def check_room(self, key: Key) -> None:
        self._pools[key].check_room()

    def submit(self, key: Key, job: Job) -> None:
        self._pools[key].submit(job)

    def ready_workers(self, key: Key) -> int:
        return len(self._pools[key].crew.ready)

    def status(self, key: Key) -> Status:
        pool = self._pools[key]
        workers = [
            WorkerStatus(
                each.number,
                each.process.pid,
                each.state.value,
                each.started,
                each.process.resident_bytes,
                each.gpu,
                each.share,
            )
            for each in pool.crew.instances
        ]
        return Status(workers, pool.waiting, pool.crew.load_error)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            for pool in self._pools.values():
                pool.check(time.monotonic(), int(_MEMORY_SHARE * self.topology.memory))

    def gpus_for(self, deployment: Deployment) -> list[int]:
        settings, present = deployment.settings, range(self.topology.gpus)
        if settings.device_type == "cpu" or not present:
            return []
        if missing := set(settings.device_ids or ()) - set(present):
            raise InvalidModel(f"deviceIds names GPU {min(missing)}, and there are only {len(present)}.")
        return settings.device_ids or list(present)

    def _rearrange(self) -> None:
        """Each model holds a share for each worker that it may have, so that scaling by load moves nobody."""
        wishes = {
            pool: [1 if self._one_core_each else settings.kiln.cores] * settings.max_workers
            for pool in self._pools.values()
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
        for (name, version), pool in self._pools.items():
            labels = ("model_name", name), ("model_version", version)
            yield ("kiln_workers_ready", labels), len(pool.crew.ready)
            yield ("kiln_queue_length", labels), pool.waiting
            yield ("kiln_worker_memory_bytes", labels), sum(each.process.resident_bytes for each in pool.crew.instances)
