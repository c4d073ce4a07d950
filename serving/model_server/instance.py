"""One instance as its pool sees it: its state, its share of the machine and the batches that it holds."""

import asyncio
import contextlib
import enum
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Protocol

from ..transport import wire
from ..transport.records import Deployment, Share, WorkerStatus
from .hardware.memory import MemoryGroups, release
from .hardware.topology import pin
from .job import Job
from .launcher import instance_environment
from .process import Process

_THREAD_VARIABLES = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"


class State(enum.Enum):
    LOADING = "LOADING"
    READY = "READY"
    STOPPING = "STOPPING"  # It finishes what it holds, and takes no more.


class Owner(Protocol):
    deployment: Deployment
    has_streamed: bool

    def reconcile(self) -> None: ...
    def on_loading(self, instance: "Instance", progress: wire.Loading | wire.Ready) -> None: ...
    def on_results(self, instance: "Instance", jobs: list[Job], results: wire.Results) -> None: ...
    def on_exit(self, instance: "Instance", cause: str | None) -> None: ...


class Instance:
    def __init__(self, owner: Owner, number: int, share: Share, gpu: int | None, groups: MemoryGroups) -> None:
        self.number, self.share, self.gpu = number, share, gpu
        self.state = State.LOADING
        self.has_loaded = False
        self.is_idempotent = False
        self.is_outdated = False  # It serves until its replacement is ready.
        # By the number of each one's first request. The first is running or, if requests overlap, all are.
        self.batches: dict[int, list[Job]] = {}
        self.started = datetime.now(UTC)
        self.heard_at = time.monotonic()  # Or given work, if it was idle.
        self._owner = owner
        self._next_number = 1
        self._fault: str | None = None
        self._is_retired = False
        deployment = owner.deployment
        self._threads = share.threads
        self._measurement: wire.Measurement | None = None
        environment = instance_environment(deployment)
        self._has_own_threads = "OMP_NUM_THREADS" in environment
        threads = {} if self._has_own_threads else dict.fromkeys(_THREAD_VARIABLES, str(share.threads))
        settings, kiln = deployment.settings, deployment.settings.kiln
        self._overlaps, self._places = bool(settings.overlap), settings.capacity if settings.overlap else 1
        placement = share.cpus, share.threads, gpu, deployment.is_on_trial
        running = settings.overlap, self._places, settings.sequence_batching
        launch = wire.Launch(deployment.recipe, *placement, kiln.idempotent, *running)
        self.process = Process(deployment, launch, threads | environment, self._on_message)
        # A container runtime starts the instance outside any group that we could make.
        self._group = groups.confine(self.process.pid, kiln.memory) if kiln.memory and not kiln.launcher else None
        self._life = asyncio.create_task(self._live(launch))

    def status(self) -> WorkerStatus:
        pid, memory = self.process.pid, self.process.resident_bytes
        return WorkerStatus(
            self.number, pid, self.state.value, self.started, memory, self.gpu, self.share, self._measurement
        )

    @property
    def jobs(self) -> list[Job]:
        return [job for batch in self.batches.values() for job in batch]

    @property
    def room(self) -> int:
        """The batches that it can start at once. None joins a request that may have killed a worker."""
        if not self.batches:
            return self._places
        return self._places - len(self.batches) if self._overlaps and not self._running[0].crashes else 0

    def admits(self, job: Job) -> bool:
        """Beside what it runs. Under continuous batching that means in the same call, which holds one kind."""
        if not self.batches:
            return True
        is_stepping = self._owner.deployment.settings.overlap == "steps"
        return not job.crashes and not (is_stepping and job.request.kind != self._running[0].request.kind)

    def run(self, jobs: list[Job], now: float) -> None:
        is_first, number, ledger = not self.batches, self._next_number, self.process.ledger
        if is_first:
            self.heard_at = now
        while self._overlaps and ledger and any(ledger.shares_slot(number, other) for other in self.batches):
            number += 1
        self.batches[number], self._next_number = jobs, number + len(jobs)
        # The shared memory holds one message, so only a batch with none ahead of it may use it.
        self.process.send(wire.Batch(number, [job.request for job in jobs]), is_first and not self._overlaps)
        for job in jobs:
            job.withdraw = self._withdraw

    def take_back(self) -> list[tuple[Job, bool]]:
        """Once it has ended: the requests that still need an answer, each with whether the handler had started it."""
        unanswered = []
        for number, job in self._numbered():
            assert self.process.ledger
            if self.process.ledger.is_abandoned(number):
                job.finish(wire.CLIENT_LEFT)
            self.process.ledger.abandon(number)  # Under a launcher, the process may outlive our attempt to end it.
            if not job.is_done:
                unanswered.append((job, self.process.ledger.has_started(number)))
        return unanswered

    def move(self, share: Share) -> None:
        """To other cores. Compiled code is bound to its number of threads, and memory to its node: those start anew."""
        if share.node != self.share.node or (share.threads != self._threads and self._owner.deployment.is_compiled):
            self.is_outdated = True
            return
        self.share = share
        if self.state is State.READY:
            self._apply_share()

    def retire(self) -> None:
        self.state, self._is_retired = State.STOPPING, True
        if not self.has_loaded:
            self.process.kill()
        elif not self.batches:
            self.process.dismiss()

    def kill(self, fault: str) -> None:
        self._fault = self._fault or fault
        self.state = State.STOPPING
        self.process.kill()

    def check(self, now: float, max_bytes: int) -> None:
        settings, silence = self._owner.deployment.settings, now - self.heard_at
        limit = settings.kiln.memory or max_bytes
        if not self.process.is_alive:
            self.process.kill()  # A child of the handler's may be keeping the connection open.
        elif self.state is State.LOADING and silence > settings.startup_timeout:
            self.kill(f"did not load within startupTimeout, {settings.startup_timeout} s")
        elif self.batches and silence > settings.response_timeout:
            self.kill(f"gave no answer within responseTimeout, {settings.response_timeout} s")
        elif not self._group and self.process.resident_bytes > limit:
            self.kill(f"went over its memory limit of {limit >> 20} MiB")

    @property
    def _running(self) -> list[Job]:
        return next(iter(self.batches.values()))

    def _numbered(self) -> Iterator[tuple[int, Job]]:
        return (each for first, batch in self.batches.items() for each in enumerate(batch, first))

    def _withdraw(self, job: Job) -> None:
        for number, held in self._numbered():
            if held is job and self.process.ledger:
                self.process.ledger.abandon(number)
                if self._overlaps:
                    self.process.send(wire.Abandon(number))

    def _running_as(self, number: int) -> Job | None:
        first = number if self._overlaps else next(iter(self.batches), 0)
        batch = self.batches.get(first, ())
        return batch[number - first] if 0 <= number - first < len(batch) else None

    def _apply_share(self) -> None:
        with contextlib.suppress(PermissionError):  # A launcher may run it as another user. It has pinned itself.
            pin(self.process.pid, self.share.cpus)
        if self.share.threads != self._threads and not self._has_own_threads:
            self._threads = self.share.threads
            self.process.send(wire.Resize(self._threads))

    def _on_message(self, message: Any) -> None:
        self.heard_at = time.monotonic()
        if type(message) is wire.Results and 0 < len(message.replies) == len(self.batches.get(message.first, ())):
            self._owner.on_results(self, self.batches.pop(message.first), message)
            if self.state is State.STOPPING and not self.batches:
                self.process.dismiss()
        elif message is None:
            self.state = State.STOPPING  # No more work must come its way while we wait for its exit status.
            self._owner.reconcile()
        elif type(message) is wire.Chunks:
            for number, reply in message.replies.items():
                if job := self._running_as(number):  # A handler's thread may send after its batch has ended.
                    (job.finish if message.are_last else job.stream)(reply)
                    self._owner.has_streamed |= not message.are_last
        elif type(message) is wire.LoadFailure:
            self.kill(f"could not load:\n{message.traceback.rstrip()}")
        elif not isinstance(message, wire.Loading | wire.Ready):
            self.kill("sent what is no valid message")
            self._owner.reconcile()
        elif self.state is State.LOADING:
            if type(message) is wire.Ready:
                self.state, self.has_loaded, self._measurement = State.READY, True, message.measurement
                self.is_idempotent = message.is_idempotent
                self._apply_share()
            self._owner.on_loading(self, message)

    async def _live(self, launch: wire.Launch) -> None:
        ending = await self.process.run(launch)
        if self._group:
            release(self._group)
            ending += ", perhaps at its memory limit" * ("signal 9" in ending)
        self.state = State.STOPPING
        was_expected = self._is_retired and not self.batches
        self._owner.on_exit(self, self._fault or (None if was_expected else ending))
        self.batches.clear()
        if self.process.ledger:
            self.process.ledger.close()
