"""`factor="auto"`: the largest factor that still saves waiting."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist

_WINDOW_BATCHES = 8  # Of the source's, between two decisions, at least.
_OPENING_BATCHES = 2, 2, 2, 4  # The first windows are short: each slow batch before echoing starts is time lost.
_HEADROOM = 1.15  # Over load time by step time, since both vary, and a wait is never made up.
_BUSY = 0.02  # A loop that waits for less than this share of its time is not held up by loading.
_WORTHWHILE = 1.2  # Below this, echoing would cost more in progress than it gains in steps.
_FIRST_DECAY, _LAST_DECAY = 0.02, 0.5
_LAST_DECAY_WITH_WORKERS = 0.04  # Their queues take several windows to run dry.


@dataclass
class Window:
    """What has happened since the last decision."""

    steps: int = 0
    batches: int = 0  # From the source.
    seconds: float = 0
    waiting_seconds: float = 0  # For the source.
    loading_seconds: float = 0  # Of the thread that reads.


@dataclass
class Pace:
    cap: float
    factor: float = 1.0
    decay: float = _FIRST_DECAY
    last_ratio: float = 1.0
    decisions: int = 0
    window_batches: int = _OPENING_BATCHES[0]

    @property
    def window_steps(self) -> int:
        """The same on all ranks, since they share both numbers."""
        return math.ceil(self.window_batches * self.factor)

    def wish(self, window: Window, workers: int) -> float:
        if not window.batches or window.seconds <= window.waiting_seconds:
            return self.factor
        step = (window.seconds - window.waiting_seconds) / window.steps
        if window.waiting_seconds > _BUSY * window.seconds:
            # The source has been working flat out, so its pace is that of the whole loop.
            ratio, self.decay = window.seconds / window.batches / step, _FIRST_DECAY
            # Echoing starts only after two slow windows: one may be a hiccup.
            wanted = _HEADROOM * ratio if self.factor > 1 or min(ratio, self.last_ratio) >= _WORTHWHILE else 1
        else:
            # Workers that are ahead hide their speed. So the factor sinks until the loop waits again.
            ratio = min(window.loading_seconds / window.batches / step, self.factor)
            needed = _HEADROOM * ratio if ratio >= _WORTHWHILE else 1
            wanted = max(min(needed, self.factor), self.factor * (1 - self.decay))
            self.decay = min(2 * self.decay, _LAST_DECAY_WITH_WORKERS if workers else _LAST_DECAY)
        self.last_ratio = ratio
        return min(round(wanted, 2), self.cap) if wanted >= _WORTHWHILE else 1.0

    def decide(self, window: Window, workers: int) -> float:
        """All ranks must call this at the same step. The rank that loads slowest holds up the rest, so it decides."""
        self.factor = float(self.wish(window, workers))
        self.decisions += 1
        batches = _OPENING_BATCHES[self.decisions] if self.decisions < len(_OPENING_BATCHES) else _WINDOW_BATCHES
        # Workers deliver in bursts of one batch each. A window that fell between two bursts would see no waiting.
        self.window_batches = workers * math.ceil(batches / workers) if workers else batches
        if dist.is_available() and dist.is_initialized():
            on_cpu = "gloo" in dist.get_backend() or dist.get_backend() == "mpi"
            device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
            agreed = torch.tensor([round(self.factor * 100), self.window_batches], device=device)
            dist.all_reduce(agreed, dist.ReduceOp.MAX)
            hundredths, self.window_batches = agreed.tolist()
            self.factor = min(hundredths / 100, self.cap)
        return self.factor
