"""What a model server tells of one model."""

from collections import deque
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from ..hardware.shares import Share
from ..wire import Measurement

_WINDOW = 1000


class WorkerStatus(NamedTuple):
    number: int
    pid: int
    state: str
    started: datetime
    resident_bytes: int
    gpu: int | None
    share: Share
    measurement: Measurement | None


class Status(NamedTuple):
    revision: str
    seats: tuple[int | None, ...]
    workers: list[WorkerStatus]
    waiting: int
    load_error: str | None
    executions: int = 0
    latencies: tuple[float, ...] = ()  # The median and the 99th percentile, of waiting and running.
    wait: float = 0  # Lately, in seconds.
    busy_workers: float = 0  # Lately, on average.
    has_streamed: bool = False
    attempt: int = 0

    @property
    def ready(self) -> list[WorkerStatus]:
        return [each for each in self.workers if each.state == "READY"]


class Usage:
    """How hard a model's instances have worked."""

    def __init__(self) -> None:
        self.executions, self.wait, self.busy_workers = 0, 0.0, 0.0
        self.latencies: deque[float] = deque(maxlen=_WINDOW)
        self.has_streamed = False
        self._spans: deque[tuple[float, float, float]] = deque(maxlen=5)

    def add_span(self, seconds: float, wait: float, busy_seconds: float) -> None:
        self._spans.append((seconds, wait, busy_seconds))
        lengths, waits, busy = zip(*self._spans)
        self.wait, self.busy_workers = sum(waits) / len(waits), sum(busy) / max(sum(lengths), 1e-3)


def percentiles(values: Collection[float], *ranks: float) -> tuple[float, ...]:
    ordered = sorted(values)
    return tuple(ordered[min(int(len(ordered) * rank / 100), len(ordered) - 1)] for rank in ranks) if ordered else ()
