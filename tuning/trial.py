"""One run of the user's function with one set of parameters."""

from __future__ import annotations

import math
import operator
import time
import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .annotations import Annotations, as_attrs, as_metrics, as_number, is_number
from .records import State, StudySpec, TrialRecord, Value
from .resumption import Resumption
from .space import Params
from .storage.store import Update

if TYPE_CHECKING:
    from .study import Study

_LONGEST_NOTE = 20_000


class Infeasible(Exception):
    """Raise it to say that these parameters cannot work. The search then avoids their region."""


class TrialEnded(RuntimeError):
    """A result came for a trial that already had one."""


class Stop(BaseException):
    """Unwinds the user's function. It is no Exception, so that their handlers let it pass."""


RUNNING_HERE: ContextVar[Trial | None] = ContextVar("kiln_running", default=None)


def read_value(given: Any, spec: StudySpec) -> tuple[Value, dict[str, float | None]]:
    """The objectives, which may not be finite, and the other numbers of a dictionary as metrics."""
    if not isinstance(given, Mapping) and not isinstance(spec.goal, Mapping):
        return as_number(given, "A trial's value"), {}
    if not isinstance(given, Mapping) or not given.keys() >= set(spec.objectives):
        if isinstance(spec.goal, Mapping):
            names = ", ".join(map(repr, spec.goal))
            raise TypeError(f"A trial's value must be a dictionary with {names}, not {given!r}.")
        raise TypeError(
            f"A trial's value must be a number, not {given!r}. For several objectives, pass "
            "goal={name: 'minimize', ...}. Beside metrics, name it 'value'."
        )
    values = {name: as_number(given[name], "A trial's value") for name in spec.objectives}
    others = {name: each for name, each in given.items() if name not in values and isinstance(name, str)}
    metrics = as_metrics({name: each for name, each in others.items() if is_number(each)})
    return values if isinstance(spec.goal, Mapping) else values["value"], metrics


def _fault_in(value: Value) -> str | None:
    numbers = value.values() if isinstance(value, dict) else [value]
    return next((f"Its value was {each}." for each in numbers if not math.isfinite(each)), None)


@dataclass
class Visit:
    """What only the process that runs a trial knows of it."""

    resumption: Resumption | None = None  # Until its first report.
    skipped: int = 0  # Reports of infinity before its first number.
    fault: str | None = None  # If the last report was one of those.
    metric_names: set[str] = field(default_factory=set)  # That it has reported, if only as NaN.
    _zero: float | None = None  # When it would have started, had it never paused.

    def begin(self, record: TrialRecord) -> None:
        self._zero = time.monotonic() - record.seconds

    def seconds(self, record: TrialRecord) -> float:
        return max(time.time() - record.started, 0) if self._zero is None else time.monotonic() - self._zero


class Trial:
    """Its attributes are as of the study's last look at its storage."""

    def __init__(self, study: Study, number: int) -> None:
        self.study, self.number = study, number

    @property
    def record(self) -> TrialRecord:
        return self.study.mirror.records[self.number]

    @property
    def params(self) -> Params:
        return dict(self.record.params)

    @property
    def state(self) -> State:
        return self.record.state

    @property
    def value(self) -> Value | None:
        return self.record.value

    @property
    def curve(self) -> Mapping[int, Value]:
        return self.record.curve

    @property
    def note(self) -> str | None:
        """Why it is infeasible, lost or complete before its end, or the traceback of its failure."""
        return self.record.note

    @property
    def attrs(self) -> Annotations:
        """Notes of your own, as JSON."""
        return Annotations(lambda: self.record.attrs, lambda given: self._send(Update(attrs=as_attrs(given))))

    @property
    def metrics(self) -> Annotations:
        """Numbers beside its value, which constraints may bound."""
        return Annotations(lambda: self.record.metrics, lambda given: self._send(Update(metrics=as_metrics(given))))

    def __getattr__(self, name: str) -> Any:
        """The rest of its record, so that whatever takes records takes trials."""
        if name.startswith("_") or name in ("study", "number", "record"):
            raise AttributeError(name)
        return getattr(self.record, name)

    @property
    def directory(self) -> Path:
        """For checkpoints. A trial that runs a lost one again gets that one's folder."""
        path = self.study.folder_of(self.record)
        path.mkdir(parents=True, exist_ok=True)
        return path

    def report(self, value: Any, step: int | None = None, **metrics: Any) -> None:
        """Adds a point to the learning curve, by default at the next step.

        NaN ends the trial. So does infinity, unless it only stands for "nothing yet" before the first number.
        """
        step, spec, visit = None if step is None else operator.index(step), self.study.spec, self._visit
        point, named = read_value(value, spec)
        named |= as_metrics(metrics)
        spent: dict[str, Any] = {"reports": self.record.reports + 1, "seconds": visit.seconds(self.record)}
        if fault := _fault_in(point):
            if self.curve or any(map(math.isnan, spec.losses(point))):
                self._send(Update(**spent))
                visit.fault = fault
                return self.complete() if spec.value == "best" else self.infeasible(fault)
            visit.skipped, visit.fault = visit.skipped + 1, fault
            return self._check_was_open(self._send(Update(**spent)))
        resumption, visit.resumption, visit.fault = visit.resumption, None, None
        if step is None and resumption:
            step = resumption.step_of(point, spec) or visit.skipped
        elif step is None:
            step = max(self.curve, default=visit.skipped - 1) + 1
        update = Update(step=step, value=point, continues=resumption.earlier.number if resumption else None, **spent)
        if resumption and step > min(resumption.earlier.curve):
            self._take_over(resumption.earlier)
        update.is_only_a_point = not self._is_its_score(point, named)
        update.metrics = self._to_keep(named, is_score=not update.is_only_a_point)
        self._check_was_open(self._send(update))

    def should_stop(self, asks_rule: bool = True) -> bool:
        """Whether the stopping rule or the policy says so, or the trial has ended."""
        study = self.study
        records = study.mirror.refresh()
        if self.state is State.LOST and not self.record.stop_requested:
            self.request_stop()  # So that `complete` does not take it for a whole run.
        if self.state is not State.RUNNING or self.record.stop_requested:
            return True
        judges = (judge for judge in (study.stopping if asks_rule else None, study.policy) if judge is not None)
        if any(self.number in judge.stop(study.spec, records) for judge in judges):
            self.request_stop()  # All who share the trial then hear the same.
        return self.record.stop_requested

    def prune(self) -> None:
        """Ends it as `stopped`, with the value that it has. Inside its own function, that is left at once."""
        if (running := RUNNING_HERE.get()) and running.study is self.study and running.number == self.number:
            raise Stop
        self._end(State.STOPPED)

    def pause(self, is_held: bool) -> None:
        """A worker that holds its generator keeps its lease. Otherwise any worker may run it again."""
        seconds = self._visit.seconds(self.record) if self.state is State.RUNNING else None
        self._send(Update(state=State.PAUSED, seconds=seconds, releases=not is_held))
        if not is_held:
            self._forget()

    def thaw(self) -> bool:
        """False if it is no longer paused."""
        self._visit.begin(self.record)
        return self._send(Update(state=State.RUNNING)) is State.PAUSED

    def request_stop(self) -> None:
        """From now on `should_stop` is true, and `complete` makes the trial `stopped`."""
        self._send(Update(request_stop=True))

    def complete(self, value: Any = None) -> None:
        """With no value, the last one reported counts. A trial that was told to stop becomes `stopped`."""
        if self.state is State.INFEASIBLE:
            return
        continues, visit = None, self._visit
        # A trial that was lost after its last checkpoint has nothing left to report.
        if visit.resumption and visit.resumption.has_checkpoint:
            self._take_over(visit.resumption.earlier)
            continues = visit.resumption.earlier.number
        result, metrics = (None, {}) if value is None else read_value(value, self.study.spec)
        fault = visit.fault if result is None else _fault_in(result)
        if result is not None and (fault or not self._is_its_score(result, metrics)):
            result, metrics = None, self._to_keep(metrics, is_score=False)
        if fault and not (self.study.spec.value == "best" and self.value is not None):
            return self.infeasible(fault)
        if result is None and self.value is None:
            raise ValueError(f"Trial {self.number} has no value: return one, yield one or call report().")
        state = State.STOPPED if self.record.stop_requested else State.COMPLETED
        divergence = visit.fault if value is None else None
        self._end(state, divergence or "", value=result, continues=continues, metrics=metrics)
        if self.state is State.LOST:
            message = f"Trial {self.number} was lost and did not run to its end, so its value does not count."
            warnings.warn(f"{message} Its parameters run again.", stacklevel=2)

    def infeasible(self, why: str = "") -> None:
        self._end(State.INFEASIBLE, why)

    def fail(self, why: str = "") -> None:
        """For an error in the run. The default policy avoids its region only if the error keeps coming back."""
        self._end(State.FAILED, why)

    def abandon(self, why: str = "") -> None:
        """Gives the parameters back, to be run again."""
        self._end(State.LOST, why)

    def override(self, **params: Any) -> None:
        """Records that the trial runs with other values than were suggested."""
        admitted = self.study.spec.space.admit(params, defaults=self.params)
        if self._send(Update(params=admitted)) is not State.RUNNING:
            raise TrialEnded(f"Trial {self.number} is {self.state}, so its parameters cannot change.")

    @property
    def _visit(self) -> Visit:
        return self.study.visits.get(self.number) or self.study.visits.setdefault(self.number, Visit())

    def _take_over(self, earlier: TrialRecord) -> None:
        """What the attempt whose checkpoint it has loaded had found."""
        attrs, metrics = {**earlier.attrs, **self.record.attrs}, {**earlier.metrics, **self.record.metrics}
        self._send(Update(value=earlier.value, attrs=attrs, metrics=dict(metrics)))

    def _to_keep(self, metrics: dict[str, float | None], is_score: bool) -> dict[str, float | None]:
        """A step that is not its score adds only what none has measured, such as a latency after training."""
        known = self._visit.metric_names
        new = {name: each for name, each in metrics.items() if name not in known and name not in self.record.metrics}
        known.update(metrics)
        return metrics if is_score else new

    def _is_its_score(self, value: Value, metrics: Mapping[str, float | None]) -> bool:
        """A step within the constraints beats any outside them."""
        spec, record = self.study.spec, self.record
        if spec.value == "last" or record.value is None:
            return True
        measures = {**record.metrics, **metrics, **(value if isinstance(value, dict) else {})}
        new = not spec.meets(measures, so_far=True), spec.losses(value)
        return new <= (not spec.allows(record, so_far=True), spec.losses(record.value))

    def _end(self, state: State, note: str = "", **fields: Any) -> None:
        # A traceback may quote a file name that is not UTF-8, and PostgreSQL's text cannot hold a NUL.
        note = str(note).encode(errors="backslashreplace").decode().replace("\0", "\\x00")
        seconds = self._visit.seconds(self.record) if self.state is State.RUNNING else None
        before = self._send(Update(state=state, note=note[-_LONGEST_NOTE:] or None, seconds=seconds, **fields))
        self._forget()
        self._check_was_open(before)

    def _forget(self) -> None:
        self.study.visits.pop(self.number, None)
        if self.study.heartbeat:
            self.study.heartbeat.discard(self.number)

    def _check_was_open(self, before: State) -> None:
        # Those who share a trial may each end it, and a trial that has reported NaN may go on to its end.
        if before in (State.COMPLETED, State.STOPPED, State.FAILED) and self.record.worker is None:
            raise TrialEnded(f"Trial {self.number} is already {before}.")

    def _send(self, update: Update) -> State:
        update.study_uid = self.study.mirror.uid
        before = self.study.store.update(self.study.name, self.number, update)
        self.study.mirror.refresh()
        return before

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and (self.study.mirror.uid, self.record) == (
            other.study.mirror.uid,
            other.record,
        )

    def __hash__(self) -> int:
        return hash((self.study.name, self.number))

    def __repr__(self) -> str:
        return f"Trial({self.number}, {self.state}, value={self.value}, params={self.params})"
