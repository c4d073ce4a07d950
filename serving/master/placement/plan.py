"""One model in a cluster: what it needs of each kind of hardware, and the slots that it holds."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...config.model import ModelSettings
from ...transport.messages import Report
from ...transport.records import Deployment, Verdict
from ...transport.wire import Measurement
from .capacity import Need, Slot
from .scaling import Scaler

_HEADROOM = 1.1  # Over the memory that has been seen.
_UNMEASURED = Measurement(memory=128 << 20)
_MIN_CORES = 0.1


class Ban(NamedTuple):
    """From a server on which the model could not load."""

    until: float
    kind: str
    error: str


@dataclass
class Plan:
    deployment: Deployment
    target: int
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # A slot on a kind that has none is a validation run.
    slots: Counter[Slot] = field(default_factory=Counter)
    ready: Counter[Slot] = field(default_factory=Counter)  # Of the slots.
    moving: Counter[Slot] = field(default_factory=Counter)  # Of the slots: they go once their successors are ready.
    failing: dict[Slot, str] = field(default_factory=dict)  # Slots whose worker could not load, with the error.
    banned: dict[str, Ban] = field(default_factory=dict)  # By server.
    resident_bytes: dict[str, int] = field(default_factory=dict)  # The most that an instance holds now, by kind.
    scaler: Scaler = field(default_factory=Scaler)
    load_error: str | None = None
    unplaced: str | None = None
    has_streamed: bool = False
    is_idempotent: bool = False
    demanded_until: float = 0  # A router holds requests for it.
    attempt: int = 0

    def update(self, deployment: Deployment) -> None:
        """Whatever failed to load gets another chance."""
        self.deployment = deployment
        self.verdicts = {kind: each for kind, each in self.verdicts.items() if each.measurement}
        self.attempt += 1
        self.banned, self.load_error, self.unplaced = {}, None, None

    def settings_at(self, now: float) -> ModelSettings:
        """Requests that were admitted get an instance, even of a model that is on its way to none."""
        settings, floor = self.deployment.settings, int(now < self.demanded_until)
        if floor <= settings.min_workers:
            return settings
        return settings.with_workers(floor, max(floor, settings.max_workers))

    def kinds(self, is_gpu_by_kind: Mapping[str, bool], admits_all: bool) -> list[str]:
        """Those that its settings let it try. It takes GPUs if there are any."""
        settings, words = self.deployment.settings, [] if admits_all else self.deployment.settings.kiln.hardware
        named = [kind for kind in is_gpu_by_kind if not words or any(word.lower() in kind.lower() for word in words)]
        needs_gpu = settings.device_type == "gpu" and not admits_all
        wants_gpu = needs_gpu or (settings.device_type != "cpu" and any(map(is_gpu_by_kind.get, named)))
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
        cores = min(max(measured.cores or 0, _MIN_CORES), 1) / core_overcommit
        memory = _HEADROOM * max(measured.memory, self.resident_bytes.get(kind, 0))
        return Need(int(_HEADROOM * measured.gpu_memory), int(kiln.memory or memory), kiln.cores or cores)

    def allows(self, slot: Slot, report: Report) -> bool:
        """`deviceIds` counts a machine's GPUs, however servers have divided them."""
        gpus = self.deployment.settings.device_ids
        return slot.server not in self.banned and (not gpus or slot.gpu is None or report.first_gpu + slot.gpu in gpus)

    def release(self, slot: Slot, count: int = 1) -> None:
        self.slots -= Counter({slot: count})
        self.moving -= Counter({slot: count})
        self.ready &= self.slots
