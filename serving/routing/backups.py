"""When a model's requests get a backup, and how many of them may."""

from collections import deque

from ..config.model import BackupSettings
from ..metrics import Series, model_labels, percentiles
from ..transport.records import Key

_WINDOW = 1000
_REFRESH = 50  # Answers between two estimates, and before the first.
_MIN_DELAY = 0.001
_MIN_RESCUE_DELAY = 0.005
_STUCK = 1.5  # Times the 95th percentile of running.
_MAX_SAVED = 50  # Backups.
_REFUND = 0.75  # For a backup that led to no second execution. It has still cost messages and a place in a queue.


def backup_counters(key: Key) -> dict[str, Series]:
    """By what has become of a backup."""
    events = "sent", "won", "cancelled", "denied"
    return {event: (f"kiln_backups_{event}_total", model_labels(*key)) for event in events}


class Backups:
    def __init__(self, settings: BackupSettings) -> None:
        self.settings = settings
        # None before the first whole answer, since until then the handler may be one that streams.
        self.delay: float | None = None
        self.rescue_delay: float | None = None  # After which a request that has begun counts as stuck.
        self.usual_run: float | None = None
        self.long_latency = 0.0
        self._runs: deque[float] = deque(maxlen=_WINDOW)  # Latencies without the wait in a queue.
        self._latencies: deque[float] = deque(maxlen=_WINDOW)
        self._answers = 0
        self._saved = _MAX_SAVED * settings.budget

    def note_answer(self, seconds: float, waited: float) -> None:
        """Only answers earn backups, so a cluster that falls behind gets fewer of them."""
        after = self.settings.after
        self._latencies.append(seconds)
        self._runs.append(seconds - waited)
        self._answers += 1
        self._saved = min(self._saved + self.settings.budget, _MAX_SAVED)
        if after and after.percentile is None:
            self.delay = after.seconds
        if self._answers % _REFRESH == 0:
            self.usual_run, long_run = percentiles(self._runs, 50, 95)
            self.long_latency, chosen = percentiles(self._latencies, 95, (after and after.percentile) or 0)
            if after and after.percentile:
                self.delay = max(chosen, _MIN_DELAY)
            self.rescue_delay = max(_STUCK * long_run, after.seconds if after else 0, _MIN_RESCUE_DELAY)

    def spend(self) -> bool:
        if self._saved < 1:
            return False
        self._saved -= 1
        return True

    def refund(self) -> None:
        self._saved = min(self._saved + _REFUND, _MAX_SAVED)
