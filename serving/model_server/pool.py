"""One model version on one server: hands its queue's requests to its instances, and sees that each is answered."""

import asyncio
import logging
import math
import time
from datetime import UTC, datetime

from ..metrics import HOST_LABELS, MetricStore, model_labels, percentiles
from ..transport import wire
from ..transport.records import Deployment, PoolStatus
from .hardware.memory import MemoryGroups
from .instance import Instance
from .job import Job
from .process import MAX_BATCHES
from .queue import JobQueue
from .sequences import SequenceQueue
from .usage import Usage
from .worker_group import WorkerGroup

log = logging.getLogger("torchkiln.serve")

# A lone instance whose batches are short is sent this much work ahead, or it would idle through every round trip.
_AHEAD_SECONDS = 0.001
_WORKER_DIED = wire.error_reply(500, "Worker died.")


class Pool:
    def __init__(
        self, deployment: Deployment, groups: MemoryGroups, metrics: MetricStore, changed: asyncio.Event
    ) -> None:
        self.deployment, self.has_streamed = deployment, False
        self._sequences = SequenceQueue(deployment.settings) if deployment.settings.sequence_batching else None
        self.queue = JobQueue() if self._sequences is None else self._sequences
        self.workers, self._usage = WorkerGroup(self, groups), Usage()
        self._metrics, self._labels, self._changed = metrics, model_labels(*deployment.key), changed
        self._handlers_labels = ("ModelName", deployment.recipe.name), ("Level", "Model")
        self._last_loaded = wire.Ready(None, False, None)
        self._batch_seconds = _AHEAD_SECONDS  # Rises at once and sinks slowly.
        self._sent_ahead = 0  # Requests. They still count as waiting.
        self._busy_seconds, self._checked_at = 0.0, time.monotonic()
        self._is_dispatch_due = False
        self._has_refused_ticket = False  # With tickets nothing waits, so a refusal is the sign of too few workers.
        self._loop = asyncio.get_running_loop()

    @property
    def waiting(self) -> int:
        return len(self.queue) + self._sent_ahead

    def status(self) -> PoolStatus:
        deployment, usage = self.deployment, self._usage
        return PoolStatus(
            deployment.revision,
            deployment.slots,
            [each.status() for each in self.workers.instances],
            self.waiting,
            self.workers.load_error,
            usage.executions,
            percentiles(usage.latencies, 50, 99),
            usage.wait,
            usage.busy_workers,
            self.has_streamed,
            self._last_loaded.is_idempotent,
            self._last_loaded.not_compiled,
            deployment.attempt,
        )

    def submit(self, job: Job) -> bool:
        if not (job.offer.is_admitted or self._has_room(job.offer.is_backup)):
            return False
        if self._sequences is not None and (objection := self._sequences.objection(job)):
            job.finish(objection)
        else:
            self.queue.add(job)
            self._dispatch_soon()
        return True

    def grant(self, job: Job) -> None:
        self.queue.grant(job)
        self._dispatch_soon()

    def update(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.workers.forgive()

    def reconcile(self) -> None:
        workers, slots = self.workers, self.deployment.slots
        workers.reconcile(len(slots) or bool(self.queue))  # Even on the way to none, one stays for what is queued.
        if self._sequences is not None:
            self._sequences.tidy(time.monotonic())
        # Requests wait for a worker to load in their router, from where they can still go to another server.
        if not workers.ready and (slots or workers.load_error):
            self.queue.decline_all()
        self._dispatch()
        self._changed.set()

    def abort(self) -> None:
        """Ends a drain that has taken too long."""
        self.queue.decline_all()
        for instance in self.workers.instances:
            for job in instance.jobs:
                job.finish(wire.STOPPED)
            instance.kill("was stopped before it had drained")

    def check(self, now: float, max_bytes: int) -> None:
        """The server calls this several times a second."""
        for instance in (instances := self.workers.instances):
            instance.check(now, max_bytes)
        seconds, self._checked_at = now - self._checked_at, now
        wait, busy, self._busy_seconds = self.queue.take_wait(now), self._busy_seconds, 0.0
        if self._has_refused_ticket:
            wait, self._has_refused_ticket = math.inf, False
        busy = max(busy, sum(seconds for each in instances if not each.room and now - each.heard_at > seconds))
        self._usage.add_span(seconds, wait, busy)
        self.reconcile()

    def on_loading(self, instance: Instance, progress: wire.Loading | wire.Ready) -> None:
        if isinstance(progress, wire.Loading):
            return self._metrics.apply(progress.metrics)
        self._last_loaded, (name, version) = progress, self.deployment.key
        labels = ("WorkerName", f"W-{instance.number % 1000 + 9000}-{name}_{version}"), *HOST_LABELS
        self._metrics.gauges["WorkerLoadTime", labels] = (datetime.now(UTC) - instance.started).total_seconds() * 1000
        self.workers.forgive()
        self.reconcile()

    def on_results(self, instance: Instance, jobs: list[Job], results: wire.Results) -> None:
        settings, seconds = self.deployment.settings, results.seconds
        if self._sent_ahead:
            self._sent_ahead -= len(next(iter(instance.batches.values()), ()))
        if self._sequences is not None:
            for job, reply in zip(jobs, results.replies):
                self._sequences.note_answer(job, reply, time.monotonic())
        self._busy_seconds += seconds / settings.capacity if settings.overlap else seconds
        self._batch_seconds += (seconds - self._batch_seconds) * (0.5 if seconds > _AHEAD_SECONDS else 0.1)
        self._dispatch()  # First, so that the instance works while we answer.
        for job, reply in zip(jobs, results.replies):
            job.finish(reply)
        self._loop.call_soon(self._account, results, jobs)  # After the answers have gone out.

    def on_exit(self, instance: Instance, cause: str | None) -> None:
        self.workers.instances.remove(instance)
        first, *ahead = [instance.jobs] if self.deployment.settings.overlap else instance.batches.values() or [[]]
        self._sent_ahead -= sum(map(len, ahead))
        unanswered = instance.take_back()
        started = [job for job, has_started in unanswered if has_started]
        for job in started:
            job.crashes += 1
            if job.crashes > 1 or job.has_streamed or not instance.is_idempotent:
                job.finish(_WORKER_DIED)
        for job in [] if started else first:  # Merely reading a request may kill a worker, and must not go on doing so.
            job.crashes += 1
            if job.crashes > 2:
                job.finish(_WORKER_DIED)
        self.queue.put_back([job for job, _ in unanswered if not job.is_done])
        if cause and instance.has_loaded:
            log.warning("Worker %d of %s %s %s.", instance.process.pid, *self.deployment.key, cause)
            self._metrics.counters["kiln_worker_failures_total", self._labels] += 1
        elif cause:
            self.workers.note_failed_start(cause)
        self.reconcile()

    def _has_room(self, is_backup: bool) -> bool:
        """Backups leave the second half of the queue to first copies."""
        settings, idle = self.deployment.settings, 0
        size = settings.job_queue_size // 2 + 1 if is_backup else settings.job_queue_size
        if self.waiting >= size or settings.use_job_ticket:
            idle = sum(each.room for each in self.workers.ready)
        if settings.use_job_ticket and len(self.queue) >= idle:
            self._has_refused_ticket = True
            return False
        return self.waiting < size + idle * self._batch_size  # What a worker is about to take does not wait.

    @property
    def _batch_size(self) -> int:
        return 1 if self.deployment.settings.overlap else self.deployment.settings.batch_size

    def _account(self, results: wire.Results, jobs: list[Job]) -> None:
        results.metrics.append(("gauge", "PredictionTime", self._handlers_labels, results.seconds * 1e5 // 1 / 100))
        self._metrics.apply(results.metrics)
        for size in results.call_sizes:
            self._metrics.observe(("kiln_batch_size", self._labels), size)
        self._usage.executions += len(jobs)
        now = time.monotonic()
        self._usage.latencies.extend([now - job.queued_at for job in jobs])

    def _dispatch_soon(self) -> None:
        """Requests that were read in the same turn of the loop share a batch, or are cancelled before they start."""
        if not self._is_dispatch_due:
            self._is_dispatch_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_dispatch_due = False
        queue, settings, ready = self.queue, self.deployment.settings, self.workers.ready
        if not (queue.jobs or queue.unclaimed):
            return
        now, size, depth = time.monotonic(), self._batch_size, 0
        if settings.client_timeout_in_mills:
            queue.expire(settings.client_timeout_in_mills, now)
        takers = [each for each in ready if each.room]
        if self._sequences is not None:
            takers = self._sequences.in_turn(takers)
        elif settings.overlap:
            takers.sort(key=lambda each: len(each.batches))
        for instance in takers:  # One that has room for more joins the end of the line.
            if queue.jobs and (batch := queue.take_batch(instance, size, now)):
                instance.run(batch, now)
                takers += [instance] if instance.room else []
        # With several instances, work that was sent ahead could be stuck behind a slow request while another idles.
        is_plain = settings.max_workers == 1 and not settings.overlap and self._sequences is None
        if is_plain and ready and now - ready[0].heard_at < _AHEAD_SECONDS:
            instance, depth = ready[0], math.ceil(min(_AHEAD_SECONDS / (self._batch_seconds or 1), MAX_BATCHES))
            while len(queue.jobs) >= size and len(instance.batches) < depth and not queue.jobs[0].crashes:
                instance.run(batch := queue.take_batch(instance, size, now), now)
                self._sent_ahead += len(batch)
        if queue.unclaimed:
            queue.claim(size * sum(max(depth - len(each.batches), each.room) for each in ready), now)
