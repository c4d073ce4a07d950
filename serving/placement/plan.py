"""One model in a cluster: what it needs of each kind of hardware, and the seats that it holds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..master.view import Verdict
from ..model_server.deployment import Deployment
from ..model_server.scaling import Scaler
from ..network.messages import Report
from ..wire import Measurement
from .rooms import Need, Spot

_HEADROOM = 1.1  # Over the memory that has been seen.
_UNMEASURED = Measurement(memory=128 << 20)
_LEAST_CORES = 0.1


class Ban(NamedTuple):
    """From a server on which the model could not load."""

    until: float
    kind: str
    error: str


@dataclass
class Plan:
    deployment: Deployment
    target: int
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # A seat on a kind that has none is a validation run.
    seats: Counter[Spot] = field(default_factory=Counter)
    ready: Counter[Spot] = field(default_factory=Counter)  # Of the seats.
    moving: Counter[Spot] = field(default_factory=Counter)  # Of the seats: they go once their successors are ready.
    failing: dict[Spot, str] = field(default_factory=dict)  # Seats whose worker could not load, with the error.
    banned: dict[str, Ban] = field(default_factory=dict)  # By server.
    resident_bytes: dict[str, int] = field(default_factory=dict)  # The most that an instance holds now, by kind.
    scaler: Scaler = field(default_factory=Scaler)
    load_error: str | None = None
    unplaced: str | None = None
    has_streamed: bool = False
    attempt: int = 0

    def update(self, deployment: Deployment) -> None:
        """Whatever failed to load gets another chance."""
        self.deployment, settings = deployment, deployment.settings
        self.target = min(max(self.target, settings.min_workers), settings.max_workers)
        self.verdicts = {kind: each for kind, each in self.verdicts.items() if each.measurement}
        self.attempt += 1
        self.banned, self.load_error, self.unplaced = {}, None, None

    def kinds(self, is_gpu_by_kind: Mapping[str, bool]) -> list[str]:
        """Those that its settings let it try. As on one machine, it takes GPUs if there are any."""
        settings, words = self.deployment.settings, self.deployment.settings.kiln.hardware
        named = [kind for kind in is_gpu_by_kind if not words or any(word.lower() in kind.lower() for word in words)]
        wants_gpu = settings.device_type == "gpu" if settings.device_type else any(map(is_gpu_by_kind.get, named))
        return [kind for kind in named if is_gpu_by_kind[kind] == wants_gpu]

    def has_passed(self, kind: str) -> bool:
        return kind in self.verdicts and not self.verdicts[kind].objection

    def judge(self, kind: str, measurement: Measurement) -> None:
        limit, seconds, objection = self.deployment.settings.kiln.max_latency_ms, measurement.seconds, None
        if limit and seconds and seconds * 1000 > limit:
            objection = f"a request takes {seconds * 1000:.1f} ms, and maxLatencyMs is {limit:g}"
        self.verdicts[kind] = Verdict(measurement, objection)

    def need(self, kind: str, core_overcommit: float) -> Need:
        """What it declares is reserved. Measured cores are shared, since few models are busy all the time."""
        kiln, verdict = self.deployment.settings.kiln, self.verdicts.get(kind)
        measured = (verdict and verdict.measurement) or _UNMEASURED
        # Given more than one core, threads keep them all busy, so only the first counts as a need.
        cores = min(max(measured.cores or 0, _LEAST_CORES), 1) / core_overcommit
        memory = _HEADROOM * max(measured.memory, self.resident_bytes.get(kind, 0))
        return Need(int(_HEADROOM * measured.gpu_memory), int(kiln.memory or memory), kiln.cores or cores)

    def allows(self, spot: Spot, report: Report) -> bool:
        """`deviceIds` counts a machine's GPUs, however servers have divided them."""
        gpus = self.deployment.settings.device_ids
        return spot.server not in self.banned and (not gpus or spot.gpu is None or report.first_gpu + spot.gpu in gpus)

    def release(self, spot: Spot, count: int = 1) -> None:
        self.seats -= Counter({spot: count})
        self.moving -= Counter({spot: count})
        self.ready &= self.seats
