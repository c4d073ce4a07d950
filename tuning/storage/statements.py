"""The frequent statements, made once: building one costs more than SQLite takes to run it."""

from sqlalchemy import Double, bindparam, cast, delete, extract, func, select, update
from sqlalchemy.dialects import postgresql, sqlite

from ..records import State
from .store import (
    Measurement,
    TrialRow,
)
from .tables import MEASUREMENTS, QUEUE, RECEIPTS, STUDIES, TRIALS

_NAMED = STUDIES.c.name == bindparam("study_name")
_THE_TRIAL = (TRIALS.c.study == bindparam("study_id")) & (TRIALS.c.number == bindparam("trial_number"))
LOCK = update(STUDIES).where(_NAMED).values(revision=STUDIES.c.revision + 1)
LOCK_AND_READ = LOCK.returning(STUDIES)  # Saves PostgreSQL a round trip. SQLite has it only from 3.35.
READ_STUDY, WRITE_STUDY = select(STUDIES).where(_NAMED), update(STUDIES).where(_NAMED)
READ_TRIAL, WRITE_TRIAL = select(TRIALS).where(_THE_TRIAL), update(TRIALS).where(_THE_TRIAL)
RUNNING = select(TRIALS).where(TRIALS.c.study == bindparam("study_id"), TRIALS.c.state == State.RUNNING.value)
QUEUED = select(QUEUE).where(QUEUE.c.study == bindparam("study_id")).order_by(QUEUE.c.id)
NEXT_QUEUED = QUEUED.limit(1)
WRITE_POINT = {
    dialect: added.on_conflict_do_update(
        index_elements=list(MEASUREMENTS.primary_key),
        set_={"revision": added.excluded.revision, "value": added.excluded.value},
    )
    for dialect, added in (("sqlite", sqlite.insert(MEASUREMENTS)), ("postgresql", postgresql.insert(MEASUREMENTS)))
}
CLOCK = select(cast(extract("epoch", func.clock_timestamp()), Double))
READ_RECEIPT = select(RECEIPTS).where(RECEIPTS.c.study == bindparam("study_id"), RECEIPTS.c.key == bindparam("given"))
DROP_RECEIPTS = delete(RECEIPTS).where(RECEIPTS.c.study == bindparam("study_id"), RECEIPTS.c.made < bindparam("before"))
CHANGED_TRIALS, CHANGED_MEASUREMENTS = (
    select(*(table.c[name] for name in row.model_fields)).where(
        table.c.study == bindparam("study_id"), table.c.revision > bindparam("since")
    )
    for table, row in ((TRIALS, TrialRow), (MEASUREMENTS, Measurement))
)
_IS_OPEN = (TRIALS.c.state == State.RUNNING.value) | (TRIALS.c.state == State.PAUSED.value)
_LEASED = TRIALS.c.study == STUDIES.c.id, _IS_OPEN, TRIALS.c.lease.is_not(None)
READ_STUDY_AND_LEASES = READ_STUDY.add_columns(select(TRIALS.c.number).where(*_LEASED).exists().label("has_leases"))
