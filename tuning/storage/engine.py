"""Opens a database and brings its schema up to date, however many processes do so at once."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, StaticPool

from .tables import VERSION, VERSION_TABLE

_BUSY_SECONDS = 120
_MIGRATION_LOCK = int.from_bytes(b"kiln")
_ALEMBIC = threading.Lock()  # It keeps the connection that it works on in a global.


class StorageError(RuntimeError):
    pass


def is_in_memory(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:")


def is_file(url: URL) -> bool:
    return url.get_backend_name() == "sqlite" and not is_in_memory(url)


def parse_url(text: str) -> URL:
    """With an absolute path, so that it means the same after a change of folder."""
    try:
        url = sqlalchemy.make_url(text)
    except sqlalchemy.exc.ArgumentError:
        raise ValueError(f"The storage {text!r} is not a URL. For a file, write 'sqlite:///{text}'.") from None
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
        raise StorageError(f"Cannot open the studies at {url}: {error.orig}") from error


@contextlib.contextmanager
def _disposing_on_error(engine: Engine) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(engine.dispose)
        yield
        undo.pop_all()


def _open_postgresql(url: URL, create: bool) -> Engine:
    try:
        engine = sqlalchemy.create_engine(url, pool_pre_ping=True, pool_size=1)
    except ModuleNotFoundError as error:
        raise StorageError(
            f"PostgreSQL needs the driver {error.name}: install torchkiln's extra `postgres`."
        ) from error
    with _disposing_on_error(engine), engine.begin() as connection:
        connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if not create:
            _check_holds_studies(connection)
        _migrate(connection)
    return engine


def _open_sqlite(url: URL, create: bool) -> Engine:
    settings = {"timeout": _BUSY_SECONDS, "check_same_thread": False}
    engine = sqlalchemy.create_engine(url, poolclass=StaticPool, connect_args=settings)

    @sqlalchemy.event.listens_for(engine, "connect")
    def skip_syncs(connection: Any, _: object) -> None:
        connection.execute("PRAGMA synchronous = NORMAL")  # With a write-ahead log, a killed process loses nothing.

    if url.database and is_file(url) and not Path(url.database).parent.is_dir():
        raise StorageError(f"Cannot open the studies at {url}: there is no folder {Path(url.database).parent}.")
    with _disposing_on_error(engine), engine.connect() as connection:
        if is_in_memory(url):
            _migrate(connection)
        elif _version(connection) != VERSION:
            if not create:
                _check_holds_studies(connection)
            with FileLock(f"{url.database}.lock"):  # SQLite does not wait its turn to change the journal.
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                _migrate(connection)
                connection.commit()
        connection.commit()
    return engine


def _version(connection: Connection) -> str | None:
    if not sqlalchemy.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sqlalchemy.select(sqlalchemy.table(VERSION_TABLE, sqlalchemy.column("version_num"))))


def _check_holds_studies(connection: Connection) -> None:
    if _version(connection) is None:
        raise StorageError(f"The database {connection.engine.url} holds no studies. It has not been changed.")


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
            f"The studies at {connection.engine.url} have schema version {found}, from a newer torchkiln; this one "
            f"reads versions up to {VERSION}. Upgrade torchkiln. The database has not been changed."
        )
    with _ALEMBIC:
        command.upgrade(settings, "head")
