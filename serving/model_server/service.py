"""A model server as a member of a cluster: it runs what the master assigns, for whichever routers call."""

import asyncio
import logging
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ServingError
from ..metrics import MetricStore
from ..transport.link import Endpoint, Link, LinkClosed, Network
from ..transport.messages import (
    Adopt,
    Assignment,
    GetMetrics,
    GetStatuses,
    Metrics,
    Offer,
    Register,
    Report,
    Statuses,
    Stop,
)
from ..transport.records import Deployment, Device, HardwareChecks, Key, PoolStatus
from .bundles import BundleCache
from .hardware.health import HealthWatch
from .hardware.neighbours import Neighbours
from .hardware.topology import Topology
from .job_service import JobService
from .server import MEMORY_SHARE, ModelServer, ServerConfig

log = logging.getLogger("torchkiln.serve")

_REPORT_SECONDS = 0.5  # Or sooner, when a worker comes or goes.
_ORPHAN_SECONDS = 30


class Identity(NamedTuple):
    name: str
    machine: str
    topology: Topology
    servers_on_machine: int = 1
    label: str | None = None
    bundle_folder: Path | None = None  # For the models' files, if it cannot read the master's.


class ModelServerService(Endpoint):
    def __init__(self, identity: Identity, config: ServerConfig, network: Network, metrics: MetricStore) -> None:
        self._identity, self._config, self._metrics = identity, config, metrics
        self._server = ModelServer(identity.topology, config, metrics)
        self._jobs = JobService(self._server.pools, network)
        self._health = HealthWatch(identity.name, identity.topology, identity.label)
        self._neighbours = Neighbours(identity.topology, identity.servers_on_machine)
        self._bundles = BundleCache(identity.bundle_folder, config.max_unpacked_size)
        self._master: Link | None = None
        self._clients: set[Link] = set()  # Masters and routers.
        self._checks: asyncio.Future[HardwareChecks | None] = asyncio.Future()
        self._assigned: dict[Key, Deployment] = {}
        self._preparing: dict[Key, asyncio.Task[None]] = {}
        self._undelivered: dict[Key, PoolStatus] = {}  # Models whose files could not be had.
        self._stop = asyncio.Event()

    async def run(self) -> None:
        """Until the master stops it, or it is left alone."""
        async with asyncio.TaskGroup() as group:
            tasks = list(map(group.create_task, (self._server.watch(), self._check_hardware(), self._keep_reporting())))
            await self._stop.wait()
            await self._drain(0)
            for task in tasks:
                task.cancel()

    def on_message(self, link: Link, message: Any) -> None:
        if type(message) is Offer:
            self._jobs.admit(link, message)
        elif isinstance(message, Assignment):
            self._assigned, self._undelivered = message.deployments, {}
            self._follow_assignment()
        elif isinstance(message, Adopt):
            self._master = link
            self._clients.add(link)
            if not self._checks.done():
                self._checks.set_result(message.checks)
            link.send(self._report())
        elif isinstance(message, Register):
            self._clients.add(link)
        else:
            self._jobs.take(message)

    async def on_call(self, link: Link, question: GetStatuses | GetMetrics | Stop) -> Statuses | Metrics | None:
        if isinstance(question, GetStatuses):
            return Statuses(self._server.statuses(question.only))
        if isinstance(question, GetMetrics):
            return Metrics(self._metrics.families())
        await self._drain(question.drain_seconds)
        asyncio.get_running_loop().call_later(0.05, self._stop.set)  # Once the answer has gone out.
        return None

    def on_close(self, link: Link) -> None:
        self._clients.discard(link)
        self._jobs.hang_up(link)

    async def _drain(self, seconds: float) -> None:
        self._assigned = {}
        await self._server.close(seconds)

    def _follow_assignment(self) -> None:
        deployable = []
        for key in [*self._assigned, *self._server.pools.keys() - self._assigned.keys()]:
            wanted, pool = self._assigned.get(key), self._server.pools.get(key)
            if key in self._preparing or key in self._undelivered:
                continue
            if wanted and self._bundles.has(wanted) and (not pool or pool.deployment.revision == wanted.revision):
                deployable.append(self._bundles.relocated(wanted))
            else:
                self._preparing[key] = asyncio.create_task(self._prepare(key))
        self._server.deploy(*deployable)

    async def _prepare(self, key: Key) -> None:
        """Drains what runs under this key, or else fetches the files. The assignment may change meanwhile."""
        wanted = self._assigned.get(key)
        try:
            if pool := self._server.pools.get(key):
                await self._server.remove(pool, self._config.unregister_model_timeout)
                self._bundles.discard(pool.deployment)
            elif wanted and self._master:
                await self._bundles.fetch(wanted, self._master)
        except LinkClosed:
            return  # The next master gives its assignment again.
        except ServingError as error:
            if wanted and wanted == self._assigned.get(key):
                log.error("A worker of %s %s %s", *key, cause := f"could not get its files: {error}")
                self._undelivered[key] = PoolStatus(wanted.revision, wanted.slots, [], 0, cause, attempt=wanted.attempt)
        finally:
            del self._preparing[key]
        self._follow_assignment()

    async def _check_hardware(self) -> None:
        if checks := await self._checks:
            await self._health.run(checks, self._is_in_use)

    async def _keep_reporting(self) -> None:
        reported_at = needed_at = time.monotonic()
        reported: object = None
        while await self._server.changed.wait():
            self._server.changed.clear()
            now, pools = time.monotonic(), self._server.pools
            needed_at = now if self._clients else needed_at
            if now - needed_at > _ORPHAN_SECONDS:
                log.warning("%s has had neither a master nor a router for a while, and stops.", self._identity.name)
                return self._stop.set()
            gist = [(key, pool.deployment.attempt, pool.workers.summary) for key, pool in pools.items()]
            if self._master and (gist != reported or now - reported_at >= _REPORT_SECONDS):
                self._master.send(self._report())
                reported, reported_at = gist, now

    def _report(self) -> Report:
        statuses = self._server.statuses() | self._undelivered
        workers = [worker for status in statuses.values() for worker in status.workers]
        self._neighbours.look([each.pid for each in workers])
        memory = int(MEMORY_SHARE * self._neighbours.memory_left(sum(each.resident_bytes for each in workers)))
        cores, devices = self._server.division.max_threads, tuple(self._health.devices)
        machine, first_gpu = self._identity.machine, self._identity.topology.first_gpu
        return Report(machine, os.getpid(), cores, memory, self._neighbours.load, devices, statuses, first_gpu)

    def _is_in_use(self, device: Device) -> bool:
        instances = (each for pool in self._server.pools.values() for each in pool.workers.instances)
        return any(device.gpu in (None, each.gpu) for each in instances)
