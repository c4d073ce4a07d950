"""Takes a request from any protocol to the model server that has its model."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator

from .errors import Unavailable
from .master.registry import Registry
from .metrics import HOST, HOST_LABELS, MetricStore
from .model_server.job import Job
from .model_server.pool import NoRoom
from .model_server.server import ModelServer
from .wire import Reply, Request


class Router:
    def __init__(self, registry: Registry, server: ModelServer, metrics: MetricStore) -> None:
        self._registry, self._server, self._metrics = registry, server, metrics
        self._id_prefix, self._numbers = str(uuid.uuid4())[:24], itertools.count()

    def new_id(self) -> str:
        """It looks like a UUID, and costs a tenth of one."""
        return f"{self._id_prefix}{next(self._numbers):012x}"

    def check_room(self, name: str, version: str | None) -> None:
        """Raises what `submit` would, before a large body has been read for nothing."""
        try:
            self._server.check_room(self._registry.find(name, version).key)
        except NoRoom:
            raise _no_worker(name, version) from None

    def submit(self, name: str, version: str | None, request: Request) -> Job:
        """The caller must `close` the job."""
        job = Job(request)
        try:
            self._server.submit(self._registry.find(name, version).key, job)
        except NoRoom:
            raise _no_worker(name, version) from None
        return job

    def close(self, name: str, version: str | None, job: Job) -> None:
        job.abandon()
        metrics, counters = self._metrics, self._metrics.counters
        labels = ("model_name", name), ("model_version", version or "default"), ("hostname", HOST)
        now, waited = time.monotonic(), job.started_at - job.queued_at
        counters["ts_inference_requests_total", labels] += 1
        counters["ts_inference_latency_microseconds", labels] += (now - job.queued_at) * 1e6
        counters["ts_queue_latency_microseconds", labels] += waited * 1e6
        metrics.gauges["QueueTime", HOST_LABELS] = waited * 1e3
        metrics.observe(("kiln_request_seconds", labels), now - job.queued_at)

    async def replies(self, name: str, version: str | None, request: Request) -> AsyncGenerator[Reply, None]:
        job = self.submit(name, version, request)
        try:
            while job.has_more:
                yield await job.next_reply()
        finally:
            self.close(name, version, job)


def _no_worker(name: str, version: str | None) -> Unavailable:
    """TorchServe's words to the last stray quote, also for a full queue."""
    model = f'"{name}" Version {version}"' if version else f'"{name}"'
    return Unavailable(
        f"Model {model} has no worker to serve inference request. "
        "Please use scale workers API to add workers. If this is a sequence inference, please check if it is closed, "
        "or expired; or exceeds maxSequenceJobQueueSize"
    )
