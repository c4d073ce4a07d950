"""What a race is asked to do, and what it finds."""

from dataclasses import dataclass, field

from .timing import ROUNDS, paired_speedup


@dataclass(frozen=True)
class Settings:
    challenger: str = "kiln"
    rival: str = "inductor"
    rounds: int = ROUNDS
    quick: bool = False  # Only check and time, with the user's lasting caches.
    memory: bool = True

    @property
    def backends(self) -> dict[str, str | None]:
        """By role, so that a backend can race itself to show the noise."""
        return {"eager": None, "rival": self.rival, "challenger": self.challenger}


@dataclass
class Result:
    """One workload's figures, by role. What was not measured is empty."""

    workload: str
    failure: str | None = None
    errors: dict[str, float] = field(default_factory=dict)
    times: dict[str, list[float]] = field(default_factory=dict)  # Seconds a call, in each round.
    cold_seconds: dict[str, float] = field(default_factory=dict)
    warm_seconds: float | None = None  # The challenger's first call in a second process.
    cold_builds: int | None = None
    warm_builds: int | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)
    operators: dict[str, int] | None = None

    def speedup(self, over: str) -> float | None:
        return paired_speedup(self.times[over], self.times["challenger"]) if self.times else None
