"""The requests that wait for one model version."""

import contextlib
from collections import deque
from collections.abc import Sequence

from ..transport.wire import waited_too_long
from .instance import Instance
from .job import Job

_CLAIM_SECONDS = 0.05  # For how long a worker is kept for a request whose router has yet to answer.


class JobQueue:
    """A request from another process that must not run twice first claims the right to start from its router."""

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()  # They may start.
        self.unclaimed: dict[Job, None] = {}  # In their order.
        self._claimed: dict[Job, float] = {}  # With the time of the claim.
        self._waited_seconds, self._taken = 0.0, 0

    def __len__(self) -> int:
        return len(self.jobs) + len(self.unclaimed) + len(self._claimed)

    def add(self, job: Job) -> None:
        job.withdraw = self._withdraw
        if job.offer.needs_grant:
            self.unclaimed[job] = None
        else:
            self.jobs.append(job)

    def put_back(self, jobs: Sequence[Job]) -> None:
        for job in reversed(jobs):
            job.withdraw, job.is_running = self._withdraw, False
            self.jobs.appendleft(job)

    def claim(self, room: int, now: float) -> None:
        """Only for as many as can start at once: until it is claimed, a request may still go to another server."""
        room -= len(self.jobs) + sum(now - since < _CLAIM_SECONDS for since in self._claimed.values())
        for _ in range(min(room, len(self.unclaimed))):
            job = next(iter(self.unclaimed))
            del self.unclaimed[job]
            self._claimed[job] = now
            job.claim()

    def grant(self, job: Job) -> None:
        if self._claimed.pop(job, None) is not None:
            self.jobs.append(job)

    def take_batch(self, instance: Instance, max_size: int, now: float) -> list[Job]:
        """Whatever is waiting. Batches grow by themselves while the instances are busy."""
        jobs = self.jobs
        if not instance.admits(jobs[0]):
            return []
        batch = [first := jobs.popleft()]
        kind = first.request.kind
        if max_size > 1 and not first.crashes and kind in ("predict", "tensors"):
            while jobs and len(batch) < max_size and jobs[0].request.kind == kind and not jobs[0].crashes:
                batch.append(jobs.popleft())
        return self._start(batch, now)

    def take_wait(self, now: float) -> float:
        """The mean wait since the last call, or that of the oldest request that still waits, whichever is longer."""
        mean = self._waited_seconds / max(self._taken, 1)
        self._waited_seconds, self._taken = 0.0, 0
        return max(mean, now - oldest.queued_at if (oldest := self._first()) else 0)

    def expire(self, milliseconds: int, now: float) -> None:
        while (job := self._first()) and job.offer.waited + now - job.queued_at > milliseconds / 1000:
            self._withdraw(job)
            job.finish(waited_too_long(milliseconds))

    def decline_all(self) -> None:
        while job := self._first():
            self._withdraw(job)
            job.decline("no worker")

    def _start(self, batch: list[Job], now: float) -> list[Job]:
        for job in batch:
            job.start(now)
            self._waited_seconds += now - job.queued_at
        self._taken += len(batch)
        return batch

    def _first(self) -> Job | None:
        return next(iter(self.jobs or self._claimed or self.unclaimed), None)

    def _withdraw(self, job: Job) -> None:
        self.unclaimed.pop(job, None)
        self._claimed.pop(job, None)
        with contextlib.suppress(ValueError):
            self.jobs.remove(job)
