"""Takes the requests that routers offer into the queues, and cancels their copies on other servers."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Mapping

from ..transport.link import Endpoint, Link, Network
from ..transport.messages import Cancel, Drop, Grant, Offer, Tie
from ..transport.records import Address, Key
from ..transport.wire import CLIENT_LEFT, TOO_LATE
from .job import Job
from .pool import Pool

_MAX_EARLY_DROPS = 10_000


class JobService:
    def __init__(self, pools: Mapping[Key, Pool], network: Network) -> None:
        self._pools, self._network = pools, network
        self._jobs: dict[str, Job] = {}
        self._counts: defaultdict[Key, defaultdict[Link, int]] = defaultdict(lambda: defaultdict(int))  # By router.
        self._peers: dict[Address, Link] = {}
        # The other replica's cancellation can arrive before the request that it cancels.
        self._early_drops: OrderedDict[str, None] = OrderedDict()

    def admit(self, router: Link, offer: Offer) -> None:
        job = self._jobs[offer.request.id] = Job(self, router, offer)
        self._counts[offer.key][router] += 1
        pool = self._pools.get(offer.key)
        if offer.twin and offer.request.id in self._early_drops:
            job.decline("dropped")
        elif offer.seconds_left is not None and offer.seconds_left <= 0:
            job.finish(TOO_LATE)
        elif not (pool and pool.deployment.slots and pool.workers.ready):
            job.decline("no worker")
        elif not pool.submit(job):
            job.decline("full")
        elif offer.seconds_left is not None and not job.is_done:
            job.timer = asyncio.get_running_loop().call_later(offer.seconds_left, job.call_off, TOO_LATE)

    def take(self, message: Grant | Tie | Cancel | Drop) -> None:
        if not (job := self._jobs.get(message.id)):
            if isinstance(message, Drop):
                self._early_drops[message.id] = None
                if len(self._early_drops) > _MAX_EARLY_DROPS:
                    self._early_drops.popitem(last=False)
        elif isinstance(message, Grant):
            self._pools[job.offer.key].grant(job)
        elif isinstance(message, Tie):
            job.twins += (message.twin,)
            if job.is_running:
                self.tell_to_drop(message.twin, message.id)
        elif job.withdraw and (isinstance(message, Cancel) or not job.is_running):
            job.withdraw(job)
            if not job.is_running:  # A handler stops when it can. Its answer tells the router that the worker is free.
                job.decline("dropped")

    def hang_up(self, router: Link) -> None:
        for job in [each for each in self._jobs.values() if each.link is router]:
            job.call_off(CLIENT_LEFT)
        for counts in self._counts.values():
            counts.pop(router, None)

    def tell_to_drop(self, twin: Address, request_id: str) -> None:
        if twin not in self._peers or self._peers[twin].trouble:
            self._peers = {address: link for address, link in self._peers.items() if not link.trouble}
            self._peers[twin] = self._network.dial(twin, Endpoint())
        self._peers[twin].send(Drop(request_id))

    def others(self, job: Job) -> int:
        counts = self._counts[job.offer.key]
        return sum(counts.values()) - counts.get(job.link, 0)

    def forget(self, job: Job) -> None:
        if self._jobs.get(job.request.id) is job:  # Its router may have sent it again, on a new link.
            del self._jobs[job.request.id]
        if job.link in (counts := self._counts[job.offer.key]):
            counts[job.link] -= 1
