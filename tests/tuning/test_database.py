"""Schemas and their versions."""

import contextlib
import re
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy
from alembic import command, config
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from torchkiln.tuning import Float, Study, tune
from torchkiln.tuning.storage import Database, engine
from torchkiln.tuning.storage.engine import StorageError, open_engine, parse_url
from torchkiln.tuning.storage.store import StoreUnreachable
from torchkiln.tuning.storage.tables import METADATA, VERSION, VERSION_TABLE

FIXTURES = Path(__file__).with_name("databases")
FIRST_FOLDERS = {1: "kept/0", 2: "kept-eed11481/0-ec05c940", 3: "kept-eed11481/0-ec05c940"}
SPACE = {"x": Float(0, 1)}


def restore(version):
    with contextlib.closing(sqlite3.connect("old.db")) as connection:
        connection.executescript((FIXTURES / f"version-{version}.sql").read_text(encoding="utf-8"))
    return Study.load("kept", "sqlite:///old.db")


def test_the_migrations_end_at_the_tables_that_the_code_uses(database):
    with open_engine(parse_url(database)).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, METADATA) == []
        assert context.get_current_revision() == VERSION


@pytest.mark.parametrize("version", range(1, int(VERSION) + 1))
def test_a_database_of_each_version_opens_whole(version):
    study = restore(version)
    assert study.best.directory == Path("kiln-trials", FIRST_FOLDERS[version]).absolute()
    assert [(trial.state, trial.params, trial.value, trial.curve, trial.note) for trial in study.trials] == [
        ("completed", {"lr": 0.01, "kind": "sgd", "momentum": 0.5}, 1.0, {0: 2.0, 1: 1.0}, None),
        ("infeasible", {"lr": 0.1, "kind": "adam"}, None, {}, "diverged"),
    ]
    notes = ({"data": "toy"}, {"size": 3}) if version > 2 else ({}, {})
    assert (study.best.reports, study.best.attrs, study.best.metrics) == (2, *notes) and study.best.seconds > 0
    assert study.suggest().params == {"lr": 0.001, "kind": "adam"}
    assert study.spec.space["momentum"] == Float(0, 1).when(kind="sgd")
    assert study.trials[2].directory.parent.name == f"kept-{study.mirror.uid[:8]}"


@pytest.mark.parametrize("version", range(1, int(VERSION) + 1))
def test_a_stored_study_resumes_with_its_arguments_and_then_with_no_others(version):
    def train(lr, kind, data, momentum=0.0, epochs=2):
        return lr

    def resume(name):
        fixed = {"data": {"name": name, "sizes": [1, 2.5]}}
        return tune(**space)(train).optimize(3, name="kept", storage="sqlite:///old.db", fixed=fixed)

    space = restore(version).spec.space
    with pytest.warns(match="function's code") if version > 1 else contextlib.nullcontext():
        assert resume("toy").best.value == 0.001
    with pytest.raises(ValueError, match="another value of 'data'"):
        resume("real")


def test_postgresql_migrates_studies_of_version_1(postgresql):
    settings = config.Config(attributes={"version_table": VERSION_TABLE})
    settings.set_main_option("script_location", str(Path(engine.__file__).with_name("migrations")))
    with sqlalchemy.create_engine(parse_url(postgresql), poolclass=sqlalchemy.NullPool).begin() as connection:
        settings.attributes["connection"] = connection
        command.upgrade(settings, "1")
        for line in (FIXTURES / "version-1.sql").read_text().splitlines():
            if line.startswith(('INSERT INTO "kiln_studies"', 'INSERT INTO "kiln_trials"')):
                connection.exec_driver_sql(re.sub(r",(\d)(?=,)", r",'\1'", line))  # Quoted, a digit fits any type.
    study = Study.load("kept", postgresql)
    assert [trial.state for trial in study.trials] == ["completed", "infeasible"] and len(study.mirror.uid) == 32


def test_no_trial_gets_the_folder_of_a_namesake_or_of_a_copy():
    first = Study("s", SPACE, storage="sqlite:///a.db", policy="random")
    with contextlib.closing(sqlite3.connect("a.db")) as source, contextlib.closing(sqlite3.connect("copy.db")) as copy:
        source.backup(copy)
    others = [Study("s", SPACE, storage=url, policy="random") for url in ("sqlite:///b.db", "sqlite://", "sqlite://")]
    assert len({study.suggest().directory.parent for study in (first, *others)}) == 4
    assert Study.load("s", "sqlite:///copy.db").suggest().directory != first.trials[0].directory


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
    theirs = sqlalchemy.create_engine(parse_url(database), poolclass=sqlalchemy.NullPool)
    with theirs.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE theirs (a INTEGER)")
    with pytest.raises(StorageError, match="holds no studies"):
        Study.load("s", database)
    assert sqlalchemy.inspect(theirs).get_table_names() == ["theirs"]


def test_sqlite_before_3_35_will_do_and_one_before_3_24_is_refused(monkeypatch):
    store, statements = Database("sqlite://"), []
    sqlalchemy.event.listen(store._engine, "before_cursor_execute", lambda *event: statements.append(event[2]))
    study = Study("s", SPACE, storage=store, policy="random")
    study.enqueue(x=1)
    study.suggest().abandon()
    (trial := study.suggest()).report(1)
    trial.complete()
    assert len(statements) > 20 and not any("RETURNING" in each for each in statements)
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(StorageError, match=r"need SQLite 3\.24 or later"):
        Database("sqlite://")


@pytest.fixture
def mount(monkeypatch, tmp_path):
    def mount(kind, options="rw"):
        table = [
            ("/", "ext4", "rw"),
            (tmp_path, "autofs", "rw"),
            (tmp_path, kind, options),
            (tmp_path / "k", "xfs", ""),
        ]
        rows = [SimpleNamespace(mountpoint=str(point), fstype=kind, opts=options) for point, kind, options in table]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: rows)

    return mount


def journal_and_syncs(study):
    with study.store._engine.connect() as connection:
        return [connection.exec_driver_sql(f"PRAGMA {name}").scalar() for name in ("journal_mode", "synchronous")]


@pytest.mark.parametrize("kind", ["nfs", "nfs4", "lustre", "gpfs", "cifs", "fuse.glusterfs"])
def test_a_file_on_the_network_has_no_write_ahead_log(mount, kind):
    mount(kind, "rw,local_lock=none")
    study = Study("s", SPACE, policy="random")
    study.suggest().complete(1)
    assert journal_and_syncs(study) == ["delete", 2] and not Path("kiln-studies.db-shm").exists()
    mount("ext4")  # As the file server sees it.
    assert journal_and_syncs(Study.load("s")) == ["delete", 2]


def test_a_file_that_has_a_log_drops_it_on_the_network_and_loses_nothing(mount, monkeypatch, tmp_path_factory):
    mount("ext4")
    study = Study("s", SPACE, policy="random")
    study.suggest().complete(1)
    assert journal_and_syncs(study) == ["wal", 1]
    mount("nfs4")
    (link := tmp_path_factory.mktemp("local") / "link.db").symlink_to(Path("kiln-studies.db").absolute())
    monkeypatch.setattr(engine, "_BUSY_SECONDS", 0.1)
    with pytest.raises(StorageError, match=r"network file system.*no other process may have the file open"):
        Study.load("s")
    study.store._engine.dispose()
    moved = Study.load("s", f"sqlite:///{link}")
    assert journal_and_syncs(moved) == ["delete", 2] and moved.best.value == 1


@pytest.mark.parametrize(("kind", "options"), [("nfs", "rw,nolock"), ("lustre", "localflock"), ("fuse.sshfs", "rw")])
def test_a_mount_without_shared_locks_is_refused(mount, kind, options):
    mount(kind, options)
    with pytest.raises(StorageError, match=f"a {kind} mount whose locks other machines do not see"):
        Study("s", SPACE)
    assert not list(Path().iterdir())


def test_postgresql_connections_have_timeouts_and_the_url_overrides_them(postgresql):
    with Database(f"{postgresql}&keepalives_idle=7")._engine.connect() as connection:
        given = connection.connection.dbapi_connection.info.get_parameters()
        limits = [
            connection.exec_driver_sql(f"SHOW {name}_timeout").scalar()
            for name in ("lock", "idle_in_transaction_session")
        ]
    assert [given[name] for name in ("connect_timeout", "keepalives_idle", "tcp_user_timeout")] == ["10", "7", "60000"]
    assert limits == ["2min", "1min"]


def test_a_frozen_worker_is_cut_off_and_frees_its_study(postgresql):
    frozen, other = (Study("s", SPACE, storage=postgresql, policy="random") for _ in range(2))
    with pytest.raises(StoreUnreachable), frozen.store._writing("s") as write:
        write.connection.exec_driver_sql("SET idle_in_transaction_session_timeout = '100ms'")
        other.suggest()
    assert frozen.suggest().number == 1


@pytest.mark.slow
def test_a_server_that_never_answers_is_given_up_and_no_password_is_shown(monkeypatch):
    monkeypatch.setitem(engine._POSTGRESQL_TIMEOUTS, "connect_timeout", 2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"127.0.0.1:{mute.getsockname()[1]}"
        for url, cause in [
            (f"postgresql://me@{address}/db?password=sesame", "timeout"),
            (f"postgresql://me:open@sesame@{address}/db", "%40"),
            (f"postgresql//me:sesame@{address}/db", "not a URL"),
        ]:
            with pytest.raises((StorageError, ValueError), match=cause) as caught:
                Database(url)
            assert "sesame" not in str(caught.value)
