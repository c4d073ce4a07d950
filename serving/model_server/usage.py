"""How hard a model's instances have worked."""

from collections import deque

_WINDOW = 1000


class Usage:
    def __init__(self) -> None:
        self.executions, self.wait, self.busy_workers = 0, 0.0, 0.0
        self.latencies: deque[float] = deque(maxlen=_WINDOW)
        self._spans: deque[tuple[float, float, float]] = deque(maxlen=5)

    def add_span(self, seconds: float, wait: float, busy_seconds: float) -> None:
        self._spans.append((seconds, wait, busy_seconds))
        lengths, waits, busy = zip(*self._spans)
        self.wait, self.busy_workers = sum(waits) / len(waits), sum(busy) / max(sum(lengths), 1e-3)
