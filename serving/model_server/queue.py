"""The requests that wait for one model version."""

import contextlib
from collections import deque
from collections.abc import Sequence

from ..wire import Reply, error_reply
from .job import Job


class JobQueue:
    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self._waited_seconds, self._taken = 0.0, 0

    def add(self, job: Job) -> None:
        job.withdraw = self._withdraw
        self.jobs.append(job)

    def put_back(self, jobs: Sequence[Job]) -> None:
        self.jobs.extendleft(job for job in reversed(jobs) if not job.is_done)

    def take_batch(self, most: int, now: float) -> list[Job]:
        """Whatever is waiting. Batches grow by themselves while the instances are busy."""
        jobs = self.jobs
        batch = [first := jobs.popleft()]
        kind = first.request.kind
        if most > 1 and not first.is_suspect and kind in ("predict", "tensors"):
            while jobs and len(batch) < most and jobs[0].request.kind == kind and not jobs[0].is_suspect:
                batch.append(jobs.popleft())
        for job in batch:
            job.start(now)
            self._waited_seconds += now - job.queued_at
        self._taken += len(batch)
        return batch

    def take_wait(self, now: float) -> float:
        """The mean wait since the last call, or that of the oldest request that still waits, whichever is longer."""
        mean = self._waited_seconds / max(self._taken, 1)
        self._waited_seconds, self._taken = 0.0, 0
        return max(mean, now - self.jobs[0].queued_at if self.jobs else 0)

    def expire(self, milliseconds: int, now: float) -> None:
        while self.jobs and now - self.jobs[0].queued_at > milliseconds / 1000:
            self.jobs.popleft().finish(
                error_reply(503, f"The request waited past clientTimeoutInMills, {milliseconds}.")
            )

    def turn_away(self, reply: Reply) -> None:
        while self.jobs:
            self.jobs.popleft().turn_away(reply)

    def _withdraw(self, job: Job) -> None:
        with contextlib.suppress(ValueError):  # It is already running.
            self.jobs.remove(job)
