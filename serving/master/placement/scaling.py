"""The scaler: how many workers a model needs, from how long its requests wait."""

from dataclasses import dataclass

from ...config.model import ModelSettings

_SUSTAINED_SECONDS = 0.5  # Shorter bursts are over before a new worker is ready.
_CALM_SHARE = 0.5  # Of the wait that adds a worker.
_MAX_UTILIZATION = 0.7  # That the remaining workers may be left with.


@dataclass
class Scaler:
    pressed_seconds: float = 0
    calm_seconds: float = 0
    calm_busy_seconds: float = 0

    def advise(self, settings: ModelSettings, workers: int, seconds: float, wait: float, busy_seconds: float) -> int:
        """After a span of `seconds`, in which requests waited `wait` seconds and the workers were busy for a total."""
        threshold = settings.kiln.scale_up_queue_ms / 1000
        self.pressed_seconds = self.pressed_seconds + seconds if wait > threshold else 0
        if wait > _CALM_SHARE * threshold:
            self.calm_seconds = self.calm_busy_seconds = 0
        else:
            self.calm_seconds += seconds
            self.calm_busy_seconds += busy_seconds
        if self.pressed_seconds >= _SUSTAINED_SECONDS:
            self.pressed_seconds = 0
            workers += 1
        elif self.calm_seconds >= settings.kiln.scale_down_after:
            workers -= self.calm_busy_seconds / self.calm_seconds <= _MAX_UTILIZATION * (workers - 1)
            self.calm_seconds = self.calm_busy_seconds = 0
        return min(max(workers, settings.min_workers), settings.max_workers)
