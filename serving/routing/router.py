"""Takes a request from any protocol to a model server. It goes by the master's last status."""

import asyncio
import contextlib
import itertools
import math
import uuid
from collections.abc import Callable
from typing import Any

from ..errors import NoRoom
from ..master.registry import Registry
from ..metrics import MetricStore
from ..transport.link import LinkClosed, Network
from ..transport.messages import ClusterStatus, GetMetrics, GetStatuses
from ..transport.records import Address, Key, Keys, View
from ..transport.wire import STOPPED, Request
from .hedged_request import HedgedRequest
from .master_client import MasterClient
from .pending import PendingRequest
from .prefixes import Hint
from .replica_set import ReplicaSet, ServerConnection
from .sequences import name_sequence

_NO_DEADLINE = 10**8  # Seconds. gRPC spells "none" as a huge number.
_TEND_SECONDS = 0.1
_ASK_SECONDS = 2


class Router:
    def __init__(self, network: Network, master_address: Address, metrics: MetricStore) -> None:
        self.registry, self.view, self.metrics = Registry(), View(0, {}, {}), metrics
        self.keys: Keys | None = None
        self.on_keys: Callable[[Keys], None] = lambda keys: None
        self.replica_sets: dict[Key, ReplicaSet] = {}
        self.master = MasterClient(network, master_address, self._follow)
        self._network = network
        self._servers: dict[str, ServerConnection] = {}
        self._id_prefix, self._numbers = str(uuid.uuid4())[:24], itertools.count()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TEND_SECONDS)
            self.master.redial_if_closed()
            for server in self._servers.values():
                if server.link.trouble:
                    server.dial(self._network)
            self._release_held()

    def new_id(self) -> str:
        """It looks like a UUID, and costs a tenth of one."""
        return f"{self._id_prefix}{next(self._numbers):012x}"

    def check_room(self, name: str, version: str | None) -> None:
        """Refuses what it already can, before a large body has been read for nothing."""
        replicas = self.replica_sets[self.registry.find(name, version).key]
        if not (replicas.admits() and replicas.may_hold()) or replicas.is_surely_full():
            raise NoRoom(name, version)

    def submit(
        self,
        name: str,
        version: str | None,
        request: Request,
        seconds: float | None = None,
        is_stream: bool = False,
        hint: Hint | None = None,
    ) -> PendingRequest:
        """`seconds` is how long the client will wait. If it leaves, the caller must `abandon` the request."""
        replicas = self.replica_sets[self.registry.find(name, version).deployment.key]
        if not replicas.admits():
            raise NoRoom(name, version)
        if replicas.deployment.settings.sequence_batching:
            name_sequence(request)
        pending = HedgedRequest(request, replicas, version, hint)
        pending.is_stream = is_stream
        if milliseconds := replicas.deployment.settings.kiln.deadline_ms:
            seconds = min(milliseconds / 1000, math.inf if seconds is None else seconds)
        if seconds is not None and seconds < _NO_DEADLINE:
            pending.expire_in(seconds)
        if not pending.is_done:
            pending.send_or_hold()
        return pending

    def readiness(self, key: Key) -> tuple[int, str | None]:
        """The ready workers, and why another is not. Those that find no place do not count against those that did."""
        replicas = self.replica_sets[key]
        if ready := replicas.reachable_workers:
            return ready, replicas.view.load_error
        no_master = None if self.master.is_up.is_set() else "could not be started: the master is down."
        return 0, replicas.view.load_error or replicas.view.unplaced or no_master

    async def ask_servers(self, question: GetStatuses | GetMetrics) -> dict[str, Any]:
        """The answers of those that give one in time, by name."""
        answers = {}

        async def ask(name: str, server: ServerConnection) -> None:
            with contextlib.suppress(LinkClosed, TimeoutError):
                answers[name] = await asyncio.wait_for(server.link.call(question), _ASK_SECONDS)

        await asyncio.gather(*itertools.starmap(ask, self._servers.items()))
        return dict(sorted(answers.items()))

    def abort(self) -> None:
        """Ends a drain that has taken too long."""
        sent = [request for server in self._servers.values() for request, _ in server.copies.values()]
        for request in [*sent, *(request for each in self.replica_sets.values() for request in each.held)]:
            request.finish(STOPPED)

    def _follow(self, status: ClusterStatus) -> None:
        self.registry, self.view = Registry(status.models, status.defaults), status.view
        addresses = {name: each.address for name, each in self.view.servers.items() if each.state != "silent"}
        stale = [name for name, each in self._servers.items() if addresses.get(name) != each.address]
        gone = list(map(self._servers.pop, stale))
        for name in addresses.keys() - self._servers.keys():
            self._servers[name] = ServerConnection(addresses[name], self._release_held)
            self._servers[name].dial(self._network)
        for key, replicas in list(self.replica_sets.items()):
            if key not in self.view.models or self.view.models[key].revision != replicas.deployment.revision:
                self.replica_sets.pop(key).close()
        for model in self.registry:
            if model.key not in self.replica_sets:
                self.replica_sets[model.key] = ReplicaSet(model.deployment, self.master, self.metrics)
            self.replica_sets[model.key].deployment = model.deployment
        for key, replicas in self.replica_sets.items():
            replicas.update(self.view.models[key], self._servers)
        for server in gone:
            server.link.close()
        self._release_held()
        if status.keys and status.keys != self.keys:
            self.keys = status.keys
            self.on_keys(status.keys)

    def _release_held(self) -> None:
        for replicas in self.replica_sets.values():
            replicas.release_held()
