"""What a loader has done since it was made."""

from dataclasses import dataclass


@dataclass
class Stats:
    factor: float  # The one in use now.
    fresh_examples: int = 0  # Taken from the source. Those that are only read ahead do not count yet.
    yielded_examples: int = 0
    waiting_seconds: float = 0  # That the training loop spent inside the loader.
    working_seconds: float = 0  # That it spent between two batches of an epoch.

    @property
    def wait_share(self) -> float:
        return self.waiting_seconds / (self.waiting_seconds + self.working_seconds or 1)
