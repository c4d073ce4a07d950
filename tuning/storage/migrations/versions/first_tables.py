"""Studies, trials, learning curves, the queue and the receipts of requests."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Integer, Text

revision = "1"
down_revision = None


def _required(**types: type) -> list[Column]:
    return [Column(name, kind, nullable=False) for name, kind in types.items()]


def _key(**types: type) -> list[Column]:
    study = Column("study", Integer, ForeignKey("kiln_studies.id"), primary_key=True)
    return [study, *(Column(name, kind, primary_key=True, autoincrement=False) for name, kind in types.items())]


def upgrade() -> None:
    op.create_table(
        "kiln_studies",
        Column("id", Integer, primary_key=True),
        Column("name", Text, nullable=False, unique=True),
        *_required(spec=JSON, revision=BigInteger, started_trials=Integer, lost_trials=Integer),
        *_required(playground_until=Double, is_wanted=Boolean, created=Double),
    )
    op.create_table(
        "kiln_trials",
        *_key(number=Integer),
        *_required(revision=BigInteger, state=Text, params=JSON, deaths=Integer, stop_requested=Boolean),
        *_required(touched=Double, started=Double),
        *(Column("value", JSON), Column("note", Text), Column("worker", Text), Column("first_attempt", Integer)),
        *(Column("lease", Double), Column("ended", Double)),
    )
    op.create_table(
        "kiln_measurements", *_key(number=Integer, step=BigInteger), *_required(revision=BigInteger, value=JSON)
    )
    op.create_table(
        "kiln_queue",
        Column("id", Integer, primary_key=True),
        Column("study", Integer, ForeignKey("kiln_studies.id"), nullable=False),
        Column("first_attempt", Integer),
        *_required(params=JSON, deaths=Integer),
    )
    op.create_table("kiln_receipts", *_key(key=Text), *_required(answer=JSON, made=Double))
    op.create_index("kiln_receipts_by_age", "kiln_receipts", ["study", "made"])
    op.create_index("kiln_trials_by_revision", "kiln_trials", ["study", "revision"])
    op.create_index("kiln_trials_by_state", "kiln_trials", ["study", "state"])
    op.create_index("kiln_measurements_by_revision", "kiln_measurements", ["study", "revision"])
