"""The real server in a process of its own, with one candidate's settings."""

import asyncio
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..archives.manifest import Archive
from ..config.server import Address, ServerSettings
from ..errors import ServingError
from ..logs import log_to_stderr
from ..master.startup import LoneHandler
from ..server import serve

_STOP_SECONDS = 5
_LOG_CHARACTERS = 3000


class CannotStart(ServingError):
    """Its text is the end of the server's log."""


class TrialServer(NamedTuple):
    socket: Path
    key: str
    log: str  # Up to when it was ready.


@contextlib.asynccontextmanager
async def running(archive: Archive, config: Mapping[str, Any], settings: ServerSettings) -> AsyncIterator[TrialServer]:
    with tempfile.TemporaryDirectory(prefix="kiln-tune-") as scratch:
        config_file, socket, keys, log = (Path(scratch, name) for name in ("config.yaml", "http", "keys", "log"))
        config_file.write_text(yaml.safe_dump(dict(config), sort_keys=False), encoding="utf-8")
        model = archive.manifest["model"] | {"configFile": str(config_file)}
        handler = LoneHandler(Archive(archive.folder, archive.manifest | {"model": model}), None, None)
        context = multiprocessing.get_context("spawn")
        readiness, report = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(handler, _private(settings, socket, keys), log, report))
        log.touch()
        process.start()
        try:
            # In a thread, or Ctrl-C would stop only the server, which would seem to have failed.
            heard = await asyncio.to_thread(lambda: multiprocessing.connection.wait([readiness, process.sentinel]))
            if readiness not in heard:
                raise CannotStart(log.read_text("utf-8", "replace")[-_LOG_CHARACTERS:].strip())
            key = json.loads(keys.read_text())["inference"]["key"]
            yield TrialServer(socket, key, log.read_text("utf-8", "replace"))
        finally:
            process.terminate()
            process.join(_STOP_SECONDS)
            process.kill()
            process.join()


def _private(settings: ServerSettings, socket: Path, keys: Path) -> ServerSettings:
    """It must neither collide with a deployment that uses the same settings, nor load that one's models."""
    address = Address("unix", str(socket), 0)
    return settings.model_copy(
        update={
            **dict.fromkeys(("inference_address", "management_address", "metrics_address"), address),
            **dict.fromkeys(("grpc_inference_address", "grpc_management_address"), "127.0.0.1"),
            **dict.fromkeys(("grpc_inference_port", "grpc_management_port"), 0),
            **dict.fromkeys(("model_store", "servers", "ray_address", "join")),
            **{"key_file": keys, "token_expiration_min": 10**6, "disable_token_authorization": False},
            **{"load_models": [], "no_config_snapshots": True, "unregister_model_timeout": 1},
        }
    )


def _serve(handler: LoneHandler, settings: ServerSettings, log: Path, report: Any) -> None:
    def stop_with_the_tuner() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    log_to_stderr()
    threading.Thread(target=stop_with_the_tuner, daemon=True).start()
    try:
        serve(settings, handler, report.send)
    except ServingError as error:
        sys.exit(str(error))
