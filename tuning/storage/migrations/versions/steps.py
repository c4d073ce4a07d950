"""What a trial has spent and noted, and the count of a study's stops."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer

revision = "3"
down_revision = "2"


def upgrade() -> None:
    op.add_column("kiln_studies", Column("stops", Integer, nullable=False, server_default="0"))
    op.add_column("kiln_trials", Column("reports", BigInteger, nullable=False, server_default="0"))
    op.add_column("kiln_trials", Column("seconds", Double, nullable=False, server_default="0"))
    for name in "attrs", "metrics":
        op.add_column("kiln_trials", Column(name, JSON, nullable=False, server_default="{}"))
    op.execute(
        "UPDATE kiln_trials SET seconds = COALESCE(ended, touched) - started, reports = (SELECT COUNT(*) "
        "FROM kiln_measurements AS point WHERE point.study = kiln_trials.study AND point.number = kiln_trials.number)"
    )
