"""Schemas and their versions."""

import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from torchkiln.tuning import Float, Study
from torchkiln.tuning.storage.engine import StorageError, open_engine, parse_url
from torchkiln.tuning.storage.tables import METADATA, VERSION, VERSION_TABLE

FIXTURES = Path(__file__).with_name("databases")


def test_the_migrations_end_at_the_tables_that_the_code_uses(database):
    with open_engine(parse_url(database)).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, METADATA) == []
        assert context.get_current_revision() == VERSION


@pytest.mark.parametrize("version", range(1, int(VERSION) + 1))
def test_a_database_of_each_version_opens_whole(version):
    with contextlib.closing(sqlite3.connect("old.db")) as connection:
        connection.executescript((FIXTURES / f"version-{version}.sql").read_text(encoding="utf-8"))
    study = Study.load("kept", "sqlite:///old.db")
    assert [(trial.state, trial.params, trial.value, trial.curve, trial.note) for trial in study.trials] == [
        ("completed", {"lr": 0.01, "kind": "sgd", "momentum": 0.5}, 1.0, {0: 2.0, 1: 1.0}, None),
        ("infeasible", {"lr": 0.1, "kind": "adam"}, None, {}, "diverged"),
    ]
    assert study.suggest().params == {"lr": 0.001, "kind": "adam"}
    assert study.spec.space["momentum"] == Float(0, 1).when(kind="sgd")


def test_threads_make_new_databases_at_once():
    with ThreadPoolExecutor(4) as pool:
        studies = pool.map(lambda n: Study("s", {"x": Float(0, 1)}, storage=f"sqlite:///{n}.db"), range(8))
        assert [study.trials for study in studies] == [[]] * 8


def test_a_newer_database_is_refused(database):
    with open_engine(parse_url(database)).begin() as connection:
        connection.execute(sqlalchemy.text(f"UPDATE {VERSION_TABLE} SET version_num = '999'"))
    with pytest.raises(StorageError, match="schema version 999, from a newer torchkiln"):
        Study.load("any", database)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("studies.db", "write 'sqlite:///studies.db'"),
        ("mysql://localhost/studies", "SQLite or PostgreSQL, not mysql"),
        ("sqlite:///missing/studies.db", "there is no folder"),
        ("sqlite:///notes.txt", "file is not a database"),
    ],
)
def test_a_wrong_storage_is_named(url, message):
    Path("notes.txt").write_text("Not a database. " * 20)
    with pytest.raises((ValueError, StorageError), match=message):
        Study("s", {"x": Float(0, 1)}, storage=url)


def test_loading_makes_no_file():
    with pytest.raises(StorageError, match="There is no file"):
        Study.load("s", "sqlite:///mistyped.db")
    assert not list(Path().iterdir())


def test_loading_leaves_another_programs_database_alone(database):
    engine = sqlalchemy.create_engine(parse_url(database), poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE theirs (a INTEGER)")
    with pytest.raises(StorageError, match="holds no studies"):
        Study.load("s", database)
    assert sqlalchemy.inspect(engine).get_table_names() == ["theirs"]
