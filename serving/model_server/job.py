"""A copy of a request, from when a router offers it until its last answer has gone back."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal, Protocol

from ..transport.link import Link
from ..transport.messages import Answer, Claim, Declined, Offer, Started
from ..transport.records import Address
from ..transport.wire import Reply


class Holder(Protocol):
    def tell_to_drop(self, twin: Address, request_id: str) -> None: ...
    def others(self, job: "Job") -> int: ...
    def forget(self, job: "Job") -> None: ...


class Job:
    has_streamed = False
    is_running = False  # It has left the queue for an instance.
    is_done = False
    withdraw: Callable[["Job"], None] | None = None  # Set by whatever holds it.
    timer: asyncio.TimerHandle | None = None  # For its deadline.

    def __init__(self, holder: Holder, link: Link, offer: Offer) -> None:
        self._holder, self.link, self.offer, self.request = holder, link, offer, offer.request
        self.queued_at = self.started_at = time.monotonic()
        self.crashes = offer.crashes  # Of workers, that it may have caused. After one it runs alone.
        self.twins: tuple[Address, ...] = (offer.twin,) if offer.twin else ()

    def claim(self) -> None:
        self.link.send(Claim(self.request.id))

    def start(self, now: float) -> None:
        self.started_at, self.is_running = now, True
        for twin in self.twins:
            self._holder.tell_to_drop(twin, self.request.id)
        if self.offer.tells_start:
            self.link.send(Started(self.request.id))

    def stream(self, reply: Reply) -> None:
        self.has_streamed = True
        if reply.is_error:
            self.call_off(reply)
        elif not self.is_done:
            self._send(reply)

    def finish(self, reply: Reply) -> None:
        if not self.is_done:
            self._end()
            self._send(reply)

    def call_off(self, reply: Reply) -> None:
        if not self.is_done:
            self.finish(reply)
            if self.withdraw:
                self.withdraw(self)

    def decline(self, reason: Literal["full", "no worker", "dropped"]) -> None:
        """This server will not run it. Its router may offer it again, here or elsewhere."""
        if not self.is_done:
            self._end()
            self.link.send(Declined(self.request.id, reason, self.crashes))

    def _end(self) -> None:
        self.is_done = True
        self._holder.forget(self)
        if self.timer:
            self.timer.cancel()

    def _send(self, reply: Reply) -> None:
        waited = self.started_at - self.queued_at
        self.link.send(Answer(self.request.id, reply, self.is_done, waited, self._holder.others(self)))
