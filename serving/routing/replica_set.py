"""One model as a router sees it: its replicas and their load, and the requests that wait for one."""

import bisect
import functools
import math
import random
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from ..metrics import HOST, HOST_LABELS, MetricStore, Series
from ..transport.link import Endpoint, Link, Network
from ..transport.messages import Answer, Claim, Declined, Demand, Register
from ..transport.records import Address, Deployment, ModelView
from ..transport.wire import Request
from .backups import Backups, backup_counters
from .master_client import MasterClient
from .prefixes import Hint, Prefixes
from .sequences import Homes

if TYPE_CHECKING:
    from .hedged_request import HedgedRequest

_COMPARED = 8  # Of many replicas, so many are drawn for each choice.
_FRESH_SECONDS = 0.1  # For how long we believe what a server has said of its load.
_PROGRESS_WEIGHT = 0.9  # Below 1, so that an idle worker beats one that is about to be.
_SHARED_STEP_WEIGHT = 0.25  # Sequences share their steps, so each slows another by about this part of its own cost.
_GONE = "It is gone."
_RECOVERY_SECONDS = 30  # For how long requests wait for a model that has lost its last server.


class ServerConnection(Endpoint):
    """To one model server, with the copies that it has yet to account for."""

    link: Link

    def __init__(self, address: Address, on_open: Callable[[], None]) -> None:
        self.address, self._on_open = address, on_open
        self.copies: dict[str, tuple[HedgedRequest, Replica]] = {}
        self.lost_at = math.inf  # Unless a link has opened since.

    def dial(self, network: Network) -> None:
        self.link = network.dial(self.address, self)
        self.link.send(Register())

    def on_open(self, link: Link) -> None:
        self.lost_at = math.inf
        self._on_open()

    def on_message(self, link: Link, message: Any) -> None:
        kind, (request, replica) = type(message), self.copies[message.id]
        if kind is Declined or (kind is Answer and message.is_last):
            del self.copies[message.id]
            replica.remove_copy(request)
        if kind is Answer:
            request.on_answer(replica, message)
        elif kind is Declined:
            request.on_declined(replica, message)
        elif kind is Claim:
            request.on_claim(replica)
        else:
            request.on_started()

    def on_close(self, link: Link) -> None:
        self.lost_at = min(self.lost_at, time.monotonic())
        copies, self.copies = self.copies, {}
        for request, replica in copies.values():
            replica.remove_copy(request)
            request.on_lost(replica)


class Replica:
    """A model's queue on one server."""

    def __init__(self, server: ServerConnection) -> None:
        self.server = server
        self.workers = self.outstanding = self.others = 0
        self._tokens, self._prefixes = 0, Prefixes()  # Of the requests that came with a hint.
        self.heard_until = self.shunned_until = self.progressed_at = 0.0

    @property
    def link(self) -> Link:
        return self.server.link

    def hear(self, others: int, now: float) -> None:
        self.others, self.heard_until, self.progressed_at = others, now + _FRESH_SECONDS, now

    def add_copy(self, request: "HedgedRequest", now: float) -> None:
        self.server.copies[request.request.id] = request, self
        if self.outstanding < self.workers:
            self.progressed_at = now
        self.outstanding += 1
        if hint := request.hint:
            self._tokens += hint.cost
            self._prefixes.add(hint)

    def remove_copy(self, request: "HedgedRequest") -> None:
        self.outstanding -= 1
        if hint := request.hint:
            self._tokens -= hint.cost

    def token_load(self, now: float, hint: Hint) -> float:
        """What stands between a request and its answer here: the prompt that is not cached, and the others' work."""
        tokens = self._tokens + (self.others * hint.cost if now < self.heard_until else 0)
        return self._prefixes.unread_tokens(hint) + _SHARED_STEP_WEIGHT * tokens / self.workers

    def load(self, now: float, usual_run: float | None) -> float:
        """Requests for each worker. One that is nearly done counts for less, and one that is overdue for more."""
        requests: float = self.outstanding + (self.others if now < self.heard_until else 0)
        if usual_run and self.outstanding >= self.workers:
            requests += _PROGRESS_WEIGHT * (abs((now - self.progressed_at) / usual_run - 1) - 1)
        return requests / self.workers

    def shun(self, now: float) -> None:
        """It has no worker, and the master has yet to say so."""
        self.shunned_until = now + _FRESH_SECONDS


class ReplicaSet:
    view: ModelView

    def __init__(self, deployment: Deployment, master: MasterClient, metrics: MetricStore) -> None:
        self.deployment = deployment
        self.replicas: list[Replica] = []
        self.held: deque[HedgedRequest] = deque()  # Until some replica is ready.
        self.backups = Backups(deployment.settings.kiln.backup)
        self.has_streamed = self.is_idempotent = False
        self._master, self._metrics, self._counters = master, metrics, backup_counters(deployment.key)
        self._known: dict[ServerConnection, Replica] = {}
        self._served_at, self._homes = -math.inf, Homes()
        for event in self._counters:
            self.count(event, 0)

    def update(self, view: ModelView, servers: Mapping[str, ServerConnection]) -> None:
        if self.replicas:
            self._served_at = time.monotonic()
        self.view, self.is_idempotent = view, view.is_idempotent
        self.has_streamed |= view.has_streamed
        workers = {servers[name]: count for name, count in view.ready.items() if name in servers}
        # A server that drops out and returns is the same replica, since it may still hold copies.
        self._known = {each: self._known.get(each) or Replica(each) for each in servers.values()}
        self.replicas = [self._known[each] for each in workers]
        for replica in self.replicas:
            replica.workers = workers[replica.server]

    def close(self) -> None:
        self.update(self.view._replace(ready={}, load_error=_GONE), {})
        self.release_held()

    @property
    def reachable_workers(self) -> int:
        """Without a master, the view may name servers that are long gone."""
        return sum(each.workers for each in self.replicas if each.server.lost_at == math.inf)

    @property
    def has_failed_to_load(self) -> bool:
        return self.view.load_error not in (None, _GONE)

    def admits(self) -> bool:
        settings = self.deployment.settings
        if not settings.max_workers or len(self.held) >= settings.job_queue_size:
            return False
        if settings.use_job_ticket and not self.replicas:  # Nothing may wait, but the next request may find a worker.
            self._master.send(Demand(self.deployment.key))
            return False
        return True

    def is_surely_full(self) -> bool:
        """From this router's own requests alone."""
        size, batch = self.deployment.settings.job_queue_size, self.deployment.settings.capacity
        return bool(self.replicas) and all(each.outstanding >= size + each.workers * batch for each in self.replicas)

    def may_hold(self, waited: float = 0) -> bool:
        """Whether a request that finds no replica has one to wait for."""
        lately = time.monotonic() - _RECOVERY_SECONDS
        if waited > self.deployment.settings.startup_timeout and not self._master.is_up.is_set():
            return False
        if self.replicas:
            return any(each.server.lost_at > lately for each in self.replicas)
        return not (self.view.load_error or (self.view.unplaced and self._served_at < lately))

    def hold(self, request: "HedgedRequest") -> None:
        bisect.insort(self.held, request, key=lambda each: each.admitted_at)
        if len(self.held) == 1:
            self._master.send(Demand(self.deployment.key))

    def release_held(self) -> None:
        while self.held and self.held[0].send():  # It leaves the line by itself.
            pass
        if self.held:
            self._master.send(Demand(self.deployment.key))

    def home_of(self, request: Request, now: float) -> Replica | None:
        return self._homes.find(request, self.replicas, now, self.deployment.settings.sequence_max_idle_m_sec / 1000)

    def choose(
        self, now: float, passed_over: Collection[Replica], hint: Hint | None, home: Replica | None = None
    ) -> Replica | None:
        """The least loaded, unless the request has a home. Ties fall by chance, or routers would all pick alike."""
        if len(self.replicas) > _COMPARED and not (home or (hint and hint.blocks)):
            drawn = random.sample(self.replicas, _COMPARED)
            if best := self._least_loaded(drawn, now, passed_over, hint):
                return best
        return self._least_loaded([home] if home else self.replicas, now, passed_over, hint)

    def count(self, event: str, number: int = 1) -> None:
        self._metrics.counters[self._counters[event]] += number

    def note_request(self, version: str | None, seconds: float, waited: float) -> None:
        metrics, (requests, latency, queue_latency, histogram) = self._metrics, _series(self.deployment.key[0], version)
        metrics.counters[requests] += 1
        metrics.counters[latency] += seconds * 1e6
        metrics.counters[queue_latency] += waited * 1e6
        metrics.gauges["QueueTime", HOST_LABELS] = waited * 1e3
        metrics.observe(histogram, seconds)

    def _least_loaded(
        self, replicas: list[Replica], now: float, passed_over: Collection[Replica], hint: Hint | None
    ) -> Replica | None:
        best, least, usual_run = None, math.inf, self.backups.usual_run
        for each in replicas:
            if each.server.link.is_open and each.shunned_until <= now and each not in passed_over:
                if len(replicas) == 1:
                    return each
                load = each.token_load(now, hint) if hint else each.load(now, usual_run)
                if (load := load + random.random() * 1e-3) < least:
                    best, least = each, load
        return best


@functools.lru_cache(10_000)
def _series(name: str, version: str | None) -> list[Series]:
    labels = ("model_name", name), ("model_version", version or "default"), ("hostname", HOST)
    names = "ts_inference_requests_total", "ts_inference_latency_microseconds", "ts_queue_latency_microseconds"
    return [(each, labels) for each in (*names, "kiln_request_seconds")]
