"""Each kind of storage, for the tests that must hold on all of them."""

import contextlib
import gc
import os
import secrets
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import sqlalchemy

from torchkiln.tuning.service import Service


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KILN_STUDIES_TOKEN", raising=False)


@pytest.fixture(scope="session")
def postgresql_socket():
    """The folder of a private server that listens on a socket there, and on no port."""
    debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    control = shutil.which("pg_ctl", path=os.pathsep.join([*debians, os.environ["PATH"]]))
    if control is None:
        (pytest.fail if os.environ.get("KILN_TEST_NEEDS_POSTGRESQL") else pytest.skip)("PostgreSQL is not installed")
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="kiln-pg-") as folder:
        if user:
            shutil.chown(folder, user)

        def pg_ctl(*arguments):
            command = [control, "--silent", "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        pg_ctl("initdb", "--options", "--username=kiln --auth=trust --no-sync --encoding=UTF8")
        pg_ctl("start", "--log", f"{folder}/log", "--options", f"-c listen_addresses='' -k {folder} -c fsync=off")
        yield folder
        gc.collect()  # Ends the heartbeats of trials that tests left running.
        pg_ctl("stop", "--mode", "immediate")


@pytest.fixture
def postgresql(postgresql_socket):
    name = f"test_{secrets.token_hex(6)}"
    server = sqlalchemy.create_engine(
        f"postgresql+psycopg://kiln@/postgres?host={postgresql_socket}", isolation_level="AUTOCOMMIT"
    )
    with server.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    server.dispose()
    return f"postgresql://kiln@/{name}?host={postgresql_socket}"


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path}/studies.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def serve():
    """Starts a service on a free port, in a thread. Its `close` returns once the port is free again."""
    with contextlib.ExitStack() as stack:

        def serve(storage, **settings):
            service = Service(storage, **settings)
            thread = threading.Thread(target=service.run)
            thread.start()
            service.close = lambda: (service.stop(), thread.join())
            stack.callback(service.close)
            return service

        yield serve


@pytest.fixture
def http(serve, sqlite):
    return serve(sqlite).url


@pytest.fixture(params=["sqlite", "postgresql", "http"])
def storage(request):
    return request.getfixturevalue(request.param)
