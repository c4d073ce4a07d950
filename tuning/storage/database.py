"""A store in SQLite or PostgreSQL."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Double, Row, bindparam, cast, delete, extract, func, insert, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import OperationalError

from ..records import State, StudySpec
from ..space import Params, Space
from .engine import is_file, is_in_memory, open_engine, parse_url
from .store import (
    MOST_ATTEMPTS,
    Additions,
    Changes,
    Claim,
    Grant,
    Measurement,
    StoreUnreachable,
    StudyRow,
    TrialRow,
    UnknownStudy,
    Update,
)
from .tables import MEASUREMENTS, QUEUE, RECEIPTS, STUDIES, TRIALS

_RECEIPT_SECONDS = 600

# Made once: building a statement costs more than SQLite takes to run it.
_NAMED = STUDIES.c.name == bindparam("study_name")
_THE_TRIAL = (TRIALS.c.study == bindparam("study_id")) & (TRIALS.c.number == bindparam("trial_number"))
_LOCK = update(STUDIES).where(_NAMED).values(revision=STUDIES.c.revision + 1).returning(STUDIES)
_READ_STUDY, _WRITE_STUDY = select(STUDIES).where(_NAMED), update(STUDIES).where(_NAMED)
_READ_TRIAL, _WRITE_TRIAL = select(TRIALS).where(_THE_TRIAL), update(TRIALS).where(_THE_TRIAL)
_RUNNING = select(TRIALS).where(TRIALS.c.study == bindparam("study_id"), TRIALS.c.state == State.RUNNING.value)
_QUEUED = select(QUEUE).where(QUEUE.c.study == bindparam("study_id")).order_by(QUEUE.c.id)
_NEXT_QUEUED = _QUEUED.limit(1)
_READ_RECEIPT = select(RECEIPTS).where(RECEIPTS.c.study == bindparam("study_id"), RECEIPTS.c.key == bindparam("given"))
_DROP_RECEIPTS = delete(RECEIPTS).where(
    RECEIPTS.c.study == bindparam("study_id"), RECEIPTS.c.made < bindparam("before")
)
_CHANGED_TRIALS, _CHANGED_MEASUREMENTS = (
    select(*(table.c[name] for name in row.model_fields)).where(
        table.c.study == bindparam("study_id"), table.c.revision > bindparam("since")
    )
    for table, row in ((TRIALS, TrialRow), (MEASUREMENTS, Measurement))
)


class Database:
    def __init__(self, url: str, create: bool = True) -> None:
        self.url = parse_url(url)
        self._engine = open_engine(self.url, create)
        weakref.finalize(self, self._engine.dispose).atexit = False  # A forked child shares the parent's connection.
        self._is_sqlite = self.url.get_backend_name() == "sqlite"
        self.address = None if is_in_memory(self.url) else self.url.render_as_string(hide_password=False)
        self.folder = Path(self.url.database or "").parent if is_file(self.url) else Path.cwd()
        self._upsert = sqlite.insert if self._is_sqlite else postgresql.insert
        self._turn = threading.Lock()  # Threads share one connection.

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Connection]:
        try:
            with self._turn, self._engine.begin() as connection:
                yield connection
        except OperationalError as error:
            raise StoreUnreachable(f"The studies at {self.url} cannot be used: {error.orig}") from error

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator["_Write"]:
        with self._transaction() as connection:
            study = _found(connection.execute(_LOCK, {"study_name": name}).first(), name)
            yield _Write(connection, study, self._now(connection))

    def _now(self, connection: Connection) -> float:
        """Workers on several machines must agree on when a lease ends."""
        if self._is_sqlite:
            return time.time()
        return connection.execute(select(cast(extract("epoch", func.clock_timestamp()), Double))).scalar_one()

    def studies(self) -> list[StudyRow]:
        with self._transaction() as connection:
            rows = connection.execute(select(STUDIES).order_by(STUDIES.c.id)).all()
        return [
            StudyRow(name=r.name, spec=r.spec, trials=r.started_trials - r.lost_trials, created=r.created) for r in rows
        ]

    def define(self, name: str, spec: dict[str, Any]) -> None:
        wanted = StudySpec.from_json(spec)
        zeros = dict.fromkeys(("revision", "started_trials", "lost_trials", "playground_until"), 0)
        with self._transaction() as connection:
            fresh = self._upsert(STUDIES).values(name=name, spec=spec, is_wanted=False, created=time.time(), **zeros)
            connection.execute(fresh.on_conflict_do_nothing())
        with self._writing(name) as write:
            stored = StudySpec.from_json(write.study.spec)
            if stored.goal != wanted.goal:
                raise ValueError(f"The study {name!r} has the goal {stored.goal!r}, not {wanted.goal!r}.")
            wanted.space.check_follows(stored.space)
            write.set_study(spec={**write.study.spec, "space": spec["space"]})
            if wanted.space != stored.space:
                write.refit_queue(wanted.space)

    def changes(self, name: str, since: int) -> Changes:
        with self._transaction() as connection:
            # Its revision is read first: a write that lands meanwhile is then sent twice, and never missed.
            study = _found(connection.execute(_READ_STUDY, {"study_name": name}).first(), name)
            which = {"study_id": study.id, "since": since}
            measurements, trials = (
                connection.execute(query, which).mappings().all() for query in (_CHANGED_MEASUREMENTS, _CHANGED_TRIALS)
            )
            queued = [row.params for row in connection.execute(_QUEUED, which)]
        return Changes(
            revision=study.revision,
            spec=study.spec,
            trials=[TrialRow(**row) for row in trials],
            measurements=[Measurement(**row) for row in measurements],
            queued=queued,
            is_wanted=study.is_wanted,
        )

    def claim(self, name: str, claim: Claim) -> Grant:
        with self._writing(name) as write:
            return Grant(**write.once("claim", claim.key, lambda: write.claim(claim).model_dump()))

    def update(self, name: str, number: int, update: Update) -> State:
        with self._writing(name) as write:
            trial = write.connection.execute(_READ_TRIAL, write.key(number)).first()
            if trial is None:
                raise ValueError(f"The study {name!r} has no trial {number}.")
            if trial.state == State.RUNNING and update.step is not None and update.value is not None:
                point = {"revision": write.study.revision, "value": update.value}
                added = self._upsert(MEASUREMENTS).values(
                    study=write.study.id, number=number, step=update.step, **point
                )
                write.connection.execute(
                    added.on_conflict_do_update(index_elements=list(MEASUREMENTS.primary_key), set_=point)
                )
            return State(write.once("update", update.key, lambda: write.update(trial, update)))

    def enqueue(self, name: str, additions: Additions) -> None:
        with self._writing(name) as write:
            write.once("enqueue", additions.key, lambda: write.enqueue(additions))


def _found(study: Row[Any] | None, name: str) -> Row[Any]:
    if study is None:
        raise UnknownStudy(f"There is no study named {name!r}.")
    return study


def _fitted(params: Params, space: Space) -> Params | None:
    """Parameters from an earlier space in this one's types, or None if it has no such point."""
    try:
        admitted = space.admit(params)
    except ValueError:
        return None
    return admitted if admitted.keys() == params.keys() else None


@dataclass
class _Write:
    """One transaction on a study that it has locked."""

    connection: Connection
    study: Row[Any]
    now: float
    newly_lost: int = 0

    def key(self, number: int) -> dict[str, int]:
        return {"study_id": self.study.id, "trial_number": number}

    def set_study(self, **fields: Any) -> None:
        self.connection.execute(_WRITE_STUDY, {"study_name": self.study.name, **fields})

    def set_trial(self, number: int, **fields: Any) -> None:
        self.connection.execute(_WRITE_TRIAL, {**self.key(number), "revision": self.study.revision, **fields})

    def queue(self, params: dict[str, Any], first_attempt: int | None = None, deaths: int = 0) -> None:
        row = {"study": self.study.id, "params": params, "first_attempt": first_attempt, "deaths": deaths}
        self.connection.execute(insert(QUEUE), row)

    def refit_queue(self, space: Space) -> None:
        for row in self.connection.execute(_QUEUED, {"study_id": self.study.id}).all():
            params = _fitted(row.params, space)
            change = delete(QUEUE) if params is None else update(QUEUE).values(params=params)
            self.connection.execute(change.where(QUEUE.c.id == row.id))

    def once(self, kind: str, key: str | None, act: Callable[[], Any]) -> Any:
        """A client that heard no answer asks again. The receipt commits with the change, so it outlives a crash."""
        if key is None:
            return act()
        study, key = self.study.id, f"{kind} {key}"
        if receipt := self.connection.execute(_READ_RECEIPT, {"study_id": study, "given": key}).first():
            return receipt.answer
        answer = act()
        self.connection.execute(_DROP_RECEIPTS, {"study_id": study, "before": self.now - _RECEIPT_SECONDS})
        self.connection.execute(insert(RECEIPTS), {"study": study, "key": key, "answer": answer, "made": self.now})
        return answer

    def enqueue(self, additions: Additions) -> None:
        for params in additions.params:
            self.queue(params)
        if additions.params:
            self.set_study(is_wanted=False)
        if additions.playground_lease is not None:
            self.set_study(playground_until=self.now + additions.playground_lease)

    def update(self, trial: Row[Any], update: Update) -> str:
        fields = update.model_dump(include={"value", "note", "params", "state"}, exclude_none=True)
        if trial.state == State.LOST and update.state and update.value is not None:
            self.set_trial(trial.number, value=update.value)  # Its worker was only slow. The result is worth keeping.
        elif trial.state != State.RUNNING:
            return trial.state
        elif update.request_stop:
            self.set_trial(trial.number, stop_requested=True)
        elif update.state is State.LOST:
            self.lose(trial, update.note, trial.deaths)
        else:
            has_ended = update.state not in (None, State.RUNNING)
            self.set_trial(trial.number, touched=self.now, ended=self.now if has_ended else None, **fields)
        return trial.state

    def lose(self, trial: Row[Any], note: str | None, deaths: int) -> None:
        if deaths >= MOST_ATTEMPTS:
            note = f"{deaths} workers in turn died while running these parameters."
            self.set_trial(trial.number, state=State.FAILED, note=note, ended=self.now)
            return
        self.set_trial(trial.number, state=State.LOST, note=note, ended=self.now)
        if params := _fitted(trial.params, Space.from_json(self.study.spec["space"])):
            self.queue(params, trial.number if trial.first_attempt is None else trial.first_attempt, deaths)
        self.newly_lost += 1
        self.set_study(lost_trials=self.study.lost_trials + self.newly_lost)

    def claim(self, claim: Claim) -> Grant:
        study, running = self.study, []
        for trial in self.connection.execute(_RUNNING, {"study_id": study.id}).all():
            if trial.lease is not None and trial.touched + trial.lease < self.now:
                self.lose(trial, f"Its worker gave no sign of life for {trial.lease:g} s.", trial.deaths + 1)
            else:
                running.append(trial)
        if own := [trial for trial in running if claim.worker is not None and trial.worker == claim.worker]:
            return Grant(outcome="trial", number=own[0].number)
        if claim.limit is not None and study.started_trials - study.lost_trials - self.newly_lost >= claim.limit:
            return Grant(outcome="full")
        if queued := self.connection.execute(_NEXT_QUEUED, {"study_id": study.id}).first():
            self.connection.execute(delete(QUEUE).where(QUEUE.c.id == queued.id))
            return self.start(claim, queued.params, queued.first_attempt, queued.deaths)
        if study.playground_until > self.now:
            self.set_study(is_wanted=True)
            return Grant(outcome="wait")
        if claim.params is None or claim.seen not in (None, study.started_trials):
            return Grant(outcome="needs_params")
        return self.start(claim, claim.params)

    def start(self, claim: Claim, params: dict[str, Any], first_attempt: int | None = None, deaths: int = 0) -> Grant:
        number = self.study.started_trials
        row = {"study": self.study.id, "number": number, "revision": self.study.revision, "state": State.RUNNING}
        row |= {"params": params, "worker": claim.worker, "first_attempt": first_attempt, "deaths": deaths}
        row |= {"stop_requested": False, "lease": claim.lease, "touched": self.now, "started": self.now}
        self.connection.execute(insert(TRIALS), row)
        self.set_study(started_trials=number + 1)
        return Grant(outcome="trial", number=number)
