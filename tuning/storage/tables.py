"""The newest schema. A change here needs a migration, and a database of the old schema in the tests."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, MetaData, Table, Text

VERSION = "3"
VERSION_TABLE = "kiln_version"
METADATA = MetaData()

STUDIES = Table(
    "kiln_studies",
    METADATA,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("spec", JSON, nullable=False),
    Column("revision", BigInteger, nullable=False),  # Every write raises it first, which also locks the study.
    Column("started_trials", Integer, nullable=False),
    Column("lost_trials", Integer, nullable=False),
    Column("playground_until", Double, nullable=False),
    Column("is_wanted", Boolean, nullable=False),
    Column("created", Double, nullable=False),
    Column("uid", Text, nullable=False),  # Random. It tells the study from a namesake in another database.
    Column("stops", Integer, nullable=False),  # Each ends the runs that began before it.
)

TRIALS = Table(
    "kiln_trials",
    METADATA,
    Column("study", ForeignKey(STUDIES.c.id), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("params", JSON, nullable=False),
    Column("value", JSON(none_as_null=True)),
    Column("note", Text),
    Column("worker", Text),
    Column("first_attempt", Integer),
    Column("deaths", Integer, nullable=False),  # Of earlier workers on these parameters.
    Column("stop_requested", Boolean, nullable=False),
    Column("lease", Double),
    Column("touched", Double, nullable=False),
    Column("started", Double, nullable=False),
    Column("ended", Double),
    Column("tag", Text),  # Random, for its folder's name. A trial from version 1 has none, and keeps its old folder.
    Column("in_outage", Boolean, nullable=False),
    Column("reports", BigInteger, nullable=False),
    Column("seconds", Double, nullable=False),
    Column("attrs", JSON, nullable=False),
    Column("metrics", JSON, nullable=False),
    Index("kiln_trials_by_revision", "study", "revision"),
    Index("kiln_trials_by_state", "study", "state"),
)

MEASUREMENTS = Table(
    "kiln_measurements",
    METADATA,
    Column("study", ForeignKey(STUDIES.c.id), primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("step", BigInteger, primary_key=True, autoincrement=False),
    Column("revision", BigInteger, nullable=False),
    Column("value", JSON, nullable=False),
    Index("kiln_measurements_by_revision", "study", "revision"),
)

QUEUE = Table(
    "kiln_queue",
    METADATA,
    Column("id", Integer, primary_key=True),
    Column("study", ForeignKey(STUDIES.c.id), nullable=False),
    Column("params", JSON, nullable=False),
    Column("first_attempt", Integer),
    Column("deaths", Integer, nullable=False),
)

RECEIPTS = Table(
    "kiln_receipts",
    METADATA,
    Column("study", ForeignKey(STUDIES.c.id), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("answer", JSON, nullable=False),
    Column("made", Double, nullable=False),
    Index("kiln_receipts_by_age", "study", "made"),
)
