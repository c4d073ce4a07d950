"""Opens a database and brings its schema up to date, however many processes do so at once."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, StaticPool

from .file_systems import find_mount
from .tables import VERSION, VERSION_TABLE

_BUSY_SECONDS = 120
_OLDEST_SQLITE = (3, 24)  # For INSERT ... ON CONFLICT.
# libpq by default waits without end to connect, and for hours on a server that has vanished.
_POSTGRESQL_TIMEOUTS = {
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
    "tcp_user_timeout": 60_000,  # Milliseconds.
}
# A worker that freezes while it holds a study's lock is cut off before the others give up waiting for it.
# These are set after connecting, since PgBouncer refuses them at the start, and only where the server has none.
_LIMIT_WAITS = f"""
    SELECT set_config(name, wanted, false) FROM pg_settings
    JOIN (VALUES ('idle_in_transaction_session_timeout', '{_BUSY_SECONDS // 2}s'), ('lock_timeout', '{_BUSY_SECONDS}s'))
    AS limits (name, wanted) USING (name) WHERE setting = '0'
"""
_MIGRATION_LOCK = int.from_bytes(b"kiln")
_ALEMBIC = threading.Lock()  # It keeps the connection that it works on in a global.


class StorageError(RuntimeError):
    pass


def is_in_memory(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:")


def is_file(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and not is_in_memory(url)


def shown(url: URL) -> str:
    """For a message. SQLAlchemy hides a password only where it stands before the host."""
    return str(url.difference_update_query([key for key in url.query if "password" in key or "secret" in key]))


def parse_url(text: str) -> URL:
    """With an absolute path, so that it means the same after a change of folder."""
    try:
        url = sqlalchemy.make_url(text)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        if "@" in text or "=" in text:  # It may hold a password.
            raise ValueError("The storage is not a URL such as postgresql://user@host:port/database.") from None
        raise ValueError(f"The storage {text!r} is not a URL. For a file, write 'sqlite:///{text}'.") from None
    if "@" in (url.host or ""):
        raise ValueError("In the storage's URL, write a password's @ as %40.")
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise ValueError(f"Studies are kept in SQLite or PostgreSQL, not {url.get_backend_name()}.")
    if url.drivername == "postgresql":
        return url.set(drivername="postgresql+psycopg")
    return url.set(database=str(Path(url.database or "").expanduser().absolute())) if is_file(url) else url


def open_engine(url: URL, create: bool = True) -> Engine:
    if not create and is_file(url) and not Path(url.database or "").exists():
        raise StorageError(f"There is no file {url.database}.")
    try:
        return (_open_sqlite if url.get_backend_name() == "sqlite" else _open_postgresql)(url, create)
    except sqlalchemy.exc.DatabaseError as error:
        raise StorageError(f"Cannot open the studies at {shown(url)}: {error.orig}") from error


@contextlib.contextmanager
def _disposing_on_error(engine: Engine) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(engine.dispose)
        yield
        undo.pop_all()


def _open_postgresql(url: URL, create: bool) -> Engine:
    chosen = {*url.query, *(["connect_timeout"] if "PGCONNECT_TIMEOUT" in os.environ else [])}
    timeouts = {name: value for name, value in _POSTGRESQL_TIMEOUTS.items() if name not in chosen}
    try:
        engine = sqlalchemy.create_engine(url, pool_pre_ping=True, pool_size=1, connect_args=timeouts)
    except ModuleNotFoundError as error:
        raise StorageError(f"PostgreSQL needs the driver {error.name}: pip install 'torchkiln[postgres]'") from error

    @sqlalchemy.event.listens_for(engine, "connect")
    def limit_waits(connection: Any, _: object) -> None:
        connection.cursor().execute(_LIMIT_WAITS)
        connection.commit()

    with _disposing_on_error(engine), engine.begin() as connection:
        connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if not create:
            _check_holds_studies(connection)
        _migrate(connection)
    return engine


def _open_sqlite(url: URL, create: bool) -> Engine:
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise StorageError(f"Studies need SQLite 3.24 or later, and this Python has {sqlite3.sqlite_version}.")
    settings = {"timeout": _BUSY_SECONDS, "check_same_thread": False}
    engine = sqlalchemy.create_engine(url, poolclass=StaticPool, connect_args=settings)
    is_local = is_in_memory(url) or _is_on_a_local_disk(Path(url.database or ""))
    with _disposing_on_error(engine), engine.connect() as connection:
        if is_in_memory(url):
            _migrate(connection)
        elif _version(connection) != VERSION or (not is_local and _journal(connection) == "wal"):
            if not create:
                _check_holds_studies(connection)
            with FileLock(f"{url.database}.lock"):  # SQLite does not wait its turn to change the journal.
                _choose_journal(connection, is_local)
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                _migrate(connection)
                connection.commit()
        if _journal(connection) == "wal":
            connection.exec_driver_sql("PRAGMA synchronous = NORMAL")  # A killed process still loses nothing.
        connection.commit()
    return engine


def _is_on_a_local_disk(path: Path) -> bool:
    if not path.parent.is_dir():
        raise StorageError(f"Cannot open the studies at {path}: there is no folder {path.parent}.")
    mount = find_mount(path)
    if mount and not mount.has_shared_locks:
        raise StorageError(
            f"{path} is on {mount.point}, a {mount.kind} mount whose locks other machines do not see, so SQLite could "
            "corrupt it. Keep the file on a local disk, with storage='sqlite:////path/studies.db', or use PostgreSQL."
        )
    return mount is not None and mount.is_local


def _journal(connection: Connection) -> str:
    return connection.exec_driver_sql("PRAGMA journal_mode").scalar_one()


def _choose_journal(connection: Connection, is_local: bool) -> None:
    """A write-ahead log is faster, but its index is shared memory, which processes on two machines do not share.

    Only a new file gets one: a file server sees as local what its clients are using over the network.
    """
    if is_local and _version(connection) is None:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
    elif not is_local and _journal(connection) == "wal":
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = DELETE")
        except sqlalchemy.exc.OperationalError as error:
            raise StorageError(
                f"{connection.engine.url.database} is on a network file system, where its write-ahead log is unsafe. "
                f"To drop the log, no other process may have the file open: {error.orig}."
            ) from error


def _version(connection: Connection) -> str | None:
    if not sqlalchemy.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sqlalchemy.select(sqlalchemy.table(VERSION_TABLE, sqlalchemy.column("version_num"))))


def _check_holds_studies(connection: Connection) -> None:
    if _version(connection) is None:
        raise StorageError(f"The database {shown(connection.engine.url)} holds no studies. It has not been changed.")


def _migrate(connection: Connection) -> None:
    if (found := _version(connection)) == VERSION:
        return
    # Alembic takes longer to import than a study takes to open.
    from alembic import command, config, script

    settings = config.Config(attributes={"connection": connection, "version_table": VERSION_TABLE})
    settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    known = {each.revision for each in script.ScriptDirectory.from_config(settings).walk_revisions()}
    if found is not None and found not in known:
        raise StorageError(
            f"The studies at {shown(connection.engine.url)} have schema version {found}, from a newer torchkiln; "
            f"this one reads versions up to {VERSION}. Upgrade torchkiln. The database has not been changed."
        )
    with _ALEMBIC:
        command.upgrade(settings, "head")
