"""A model server as a process of a cluster: it runs what the master orders, for whichever routers call."""

import asyncio
import gc
import logging
import os
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client import Metric

from ..config.server import ServerSettings
from ..errors import ServingError
from ..hardware.health import Device, HealthWatch
from ..hardware.neighbours import Neighbours
from ..hardware.topology import Topology
from ..metrics import MetricStore
from ..model_server.deployment import Deployment, Key
from ..model_server.server import MEMORY_SHARE, ModelServer
from ..model_server.status import Status
from ..network.link import Link, LinkClosed, Methods
from ..network.messages import Adopt, Attend, Orders, Report
from .errands import Desk
from .shipping import Depot

log = logging.getLogger("torchkiln.serve")

_LOOK_SECONDS = 0.05
_REPORT_SECONDS = 0.5  # Or sooner, when a worker comes or goes.
_ORPHAN_SECONDS = 30


class Identity(NamedTuple):
    name: str
    machine: str
    topology: Topology
    servers_on_machine: int = 1
    label: str | None = None
    depot: Path | None = None  # For the models' files, if it cannot read the master's.


class Node:
    def __init__(self, identity: Identity, settings: ServerSettings, secret: str) -> None:
        self._identity, self._settings, self._secret = identity, settings, secret
        self._metrics = MetricStore()
        self._server = ModelServer(identity.topology, settings, self._metrics)
        self._desk = Desk(self._server.pools, secret)
        self._health = HealthWatch(identity.name, identity.topology, identity.label, settings)
        self._neighbours = Neighbours(identity.topology, identity.servers_on_machine)
        self._depot = Depot(identity.depot, settings.max_unpacked_size)
        self._master: Link | None = None
        self._attendants: set[Link] = set()
        self._orders: dict[Key, Deployment] = {}
        self._obeying: dict[Key, asyncio.Task[None]] = {}
        self._undelivered: dict[Key, Status] = {}  # Models whose files could not be unpacked.
        self._stop = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        """Until the master stops it, or it is left alone."""
        methods: Methods = {"statuses": self._statuses, "metrics": self._collect, "stop": self._drain}
        service = await asyncio.get_running_loop().create_server(
            lambda: Link(self._secret, self._on_message, self._on_close, methods), sock=listener
        )
        gc.freeze()  # Or full collections would walk every module, between two requests.
        async with asyncio.TaskGroup() as group:
            duties = self._server.watch(), self._health.run(self._is_in_use), self._keep_reporting()
            tasks = [group.create_task(duty) for duty in duties]
            await self._stop.wait()
            await self._server.close(0)
            for task in tasks:
                task.cancel()
        service.close()

    def _on_message(self, link: Link, message: Any) -> None:
        if isinstance(message, Orders):
            self._orders = message.deployments
            for key in {*self._orders, *self._server.pools, *self._undelivered} - self._obeying.keys():
                self._obeying[key] = asyncio.create_task(self._obey(key))
        elif isinstance(message, Adopt):
            self._master = link
            self._attendants.add(link)
            link.send(self._report())
        elif isinstance(message, Attend):
            self._attendants.add(link)
            self._desk.attend(link)
        else:
            self._desk.take(link, message)

    def _on_close(self, link: Link) -> None:
        self._attendants.discard(link)
        self._desk.hang_up(link)

    async def _statuses(self, link: Link, only: Key | None) -> dict[Key, Status]:
        return self._server.statuses(only)

    async def _collect(self, link: Link) -> list[Metric]:
        return list(self._metrics.collect())

    async def _drain(self, master: Link, seconds: float) -> None:
        self._orders = {}
        await self._server.close(seconds)
        asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._stop.set)  # Once the answer has gone out.

    async def _obey(self, key: Key) -> None:
        """Orders may change while it drains or fetches, so it looks at them again after each."""
        self._undelivered.pop(key, None)
        try:
            while True:
                order, pool = self._orders.get(key), self._server.pools.get(key)
                if pool and not (order and order.revision == pool.deployment.revision):
                    await self._server.remove(key, self._settings.unregister_model_timeout)
                    self._depot.discard(pool.deployment)
                elif order and not self._depot.has(order):
                    assert self._master
                    await self._master.call("ship", order.key)
                    await self._depot.unpack(order)
                else:
                    if order and (local := self._depot.relocated(order)) != (pool and pool.deployment):
                        self._server.deploy(local)
                    return
        except LinkClosed:
            return  # The next master gives its orders again.
        except ServingError as error:
            if order := self._orders.get(key):
                cause = f"could not get its files: {error}"
                log.error("A worker of %s %s %s", *key, cause)
                self._undelivered[key] = Status(order.revision, order.seats or (), [], 0, cause, attempt=order.attempt)
        finally:
            del self._obeying[key]

    async def _keep_reporting(self) -> None:
        reported_at = attended_at = time.monotonic()
        reported: object = None
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            now, pools = time.monotonic(), self._server.pools
            attended_at = now if self._attendants else attended_at
            if now - attended_at > _ORPHAN_SECONDS:
                log.warning("%s has had neither a master nor a router for a while, and stops.", self._identity.name)
                self._stop.set()
                return
            gist = [(key, p.crew.load_error, len(p.crew.ready), len(p.crew.instances)) for key, p in pools.items()]
            if self._master and (gist != reported or now - reported_at >= _REPORT_SECONDS):
                self._master.send(self._report())
                reported, reported_at = gist, now

    def _report(self) -> Report:
        statuses = self._server.statuses() | self._undelivered
        workers = [worker for status in statuses.values() for worker in status.workers]
        self._neighbours.look([each.pid for each in workers])
        memory = int(MEMORY_SHARE * self._neighbours.memory_left(sum(each.resident_bytes for each in workers)))
        cores, devices = self._server.division.most_threads, tuple(self._health.devices)
        machine, first_gpu = self._identity.machine, self._identity.topology.first_gpu
        return Report(machine, os.getpid(), cores, memory, self._neighbours.load, devices, statuses, first_gpu)

    def _is_in_use(self, device: Device) -> bool:
        instances = (each for pool in self._server.pools.values() for each in pool.crew.instances)
        return any(device.gpu in (None, each.gpu) for each in instances)
