"""A store in SQLite or PostgreSQL."""

import contextlib
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, delete, select
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError, OperationalError

from ..definition import Definition
from ..records import State, StudySpec
from . import statements
from .engine import is_file, is_in_memory, open_engine, parse_url, shown
from .store import (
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
    Write,
    check_identity,
)
from .tables import MEASUREMENTS, QUEUE, RECEIPTS, STUDIES, TRIALS
from .transaction import Transaction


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
        except DBAPIError as error:
            if not (isinstance(error, OperationalError) or error.connection_invalidated):
                raise
            raise StoreUnreachable(f"The studies at {shown(self.url)} cannot be used: {error.orig}") from error

    @contextlib.contextmanager
    def _writing(self, name: str, write: Write | None = None) -> Iterator[Transaction]:
        with self._transaction() as connection:
            if self._is_sqlite:
                connection.execute(statements.LOCK, {"study_name": name})
            read = connection.execute(
                statements.READ_STUDY if self._is_sqlite else statements.LOCK_AND_READ, {"study_name": name}
            )
            study = _found(read.first(), name)
            check_identity(name, study.uid, write.study_uid if write else None)
            yield Transaction(connection, study, self._now(connection))

    def _now(self, connection: Connection) -> float:
        """Workers on several machines must agree on when a lease ends."""
        return time.time() if self._is_sqlite else connection.execute(statements.CLOCK).scalar_one()

    def studies(self) -> list[StudyRow]:
        with self._transaction() as connection:
            rows = connection.execute(select(STUDIES).order_by(STUDIES.c.id)).all()
        return [
            StudyRow(name=r.name, uid=r.uid, spec=r.spec, trials=r.started_trials - r.lost_trials, created=r.created)
            for r in rows
        ]

    def define(self, name: str, spec: dict[str, Any]) -> list[str]:
        wanted = StudySpec.from_json(spec)
        zeros = dict.fromkeys(("revision", "started_trials", "lost_trials", "playground_until", "stops"), 0)
        with self._transaction() as connection:
            fresh = self._upsert(STUDIES).values(name=name, spec=spec, is_wanted=False, created=time.time(), **zeros)
            connection.execute(fresh.values(uid=secrets.token_hex(16)).on_conflict_do_nothing())
        with self._writing(name) as write:
            stored = StudySpec.from_json(write.study.spec)
            if stored.goal != wanted.goal:
                raise ValueError(f"The study {name!r} has the goal {stored.goal!r}, not {wanted.goal!r}.")
            if stored.value != wanted.value:
                raise ValueError(f"The study {name!r} has value={stored.value!r}, not {wanted.value!r}.")
            wanted.space.check_follows(stored.space)
            merged, notices = {**write.study.spec, "space": spec["space"]}, list[str]()
            merged.pop("constraints", None)
            merged |= {"constraints": spec["constraints"]} if wanted.constraints else {}
            if "definition" in spec:
                definition, notices = write.redefine(Definition(**spec["definition"]), {*wanted.space, *stored.space})
                merged["definition"] = definition.model_dump()
            if wanted.constraints != stored.constraints:
                notices.append(f"The study {name!r} resumes with a change in the constraints.")
            write.set_study(spec=merged)
            if wanted.space != stored.space:
                write.refit_queue(wanted.space)
            return notices

    def changes(self, name: str, since: int) -> Changes:
        with self._transaction() as connection:
            # Its revision is read first: a write that lands meanwhile is then sent twice, and never missed.
            study = _found(connection.execute(statements.READ_STUDY_AND_LEASES, {"study_name": name}).first(), name)
            which, now = {"study_id": study.id, "since": since}, self._now(connection) if study.has_leases else None
            measurements, trials = (
                connection.execute(query, which).mappings().all()
                for query in (statements.CHANGED_MEASUREMENTS, statements.CHANGED_TRIALS)
            )
            queued = [row.params for row in connection.execute(statements.QUEUED, which)]
        return Changes(
            uid=study.uid,
            now=now,
            revision=study.revision,
            spec=study.spec,
            trials=[TrialRow(**row) for row in trials],
            measurements=[Measurement(**row) for row in measurements],
            queued=queued,
            is_wanted=study.is_wanted,
            stops=study.stops,
        )

    def claim(self, name: str, claim: Claim) -> Grant:
        with self._writing(name, claim) as write:
            return Grant(**write.once("claim", claim.key, lambda: write.claim(claim).model_dump()))

    def update(self, name: str, number: int, update: Update) -> State:
        with self._writing(name, update) as write:
            trial = write.connection.execute(statements.READ_TRIAL, write.key(number)).first()
            if trial is None:
                raise ValueError(f"The study {name!r} has no trial {number}.")
            return State(write.once("update", update.key, lambda: write.update(trial, update)))

    def enqueue(self, name: str, additions: Additions) -> None:
        with self._writing(name, additions) as write:
            write.once("enqueue", additions.key, lambda: write.enqueue(additions))

    def delete(self, name: str, write: Write) -> None:
        with self._writing(name, write) as locked:
            for table in MEASUREMENTS, QUEUE, RECEIPTS, TRIALS:
                locked.connection.execute(delete(table).filter_by(study=locked.study.id))
            locked.connection.execute(delete(STUDIES).filter_by(id=locked.study.id))


def _found(study: Row[Any] | None, name: str) -> Row[Any]:
    if study is None:
        raise UnknownStudy(f"There is no study named {name!r}.")
    return study
