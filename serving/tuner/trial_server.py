"""The real server in a process of its own, with one candidate's settings."""

import asyncio
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import tempfile
import threading
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import yaml

from ..archives.manifest import Archive
from ..config.server import Address, ServerSettings
from ..errors import NoModelLoaded, ServingError
from ..launch.server import serve
from ..master.startup import LoneHandler

_STOP_SECONDS = 5


class CannotStart(ServingError):
    """Its text is the cause, with the handler's traceback if there is one."""


class TrialServer(NamedTuple):
    socket: Path
    key: str
    not_compiled: str | None  # The reason.


@contextlib.asynccontextmanager
async def running(archive: Archive, config: Mapping[str, Any], settings: ServerSettings) -> AsyncIterator[TrialServer]:
    with tempfile.TemporaryDirectory(prefix="kiln-tune-") as scratch:
        config_file, socket, keys = (Path(scratch, name) for name in ("config.yaml", "http", "keys"))
        config_file.write_text(yaml.safe_dump(dict(config), sort_keys=False), encoding="utf-8")
        model = archive.manifest["model"] | {"configFile": str(config_file)}
        handler = LoneHandler(Archive(archive.folder, archive.manifest | {"model": model}), None, None)
        context = multiprocessing.get_context("spawn")
        readiness, report = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(handler, _private(settings, socket, keys), report))
        process.start()
        try:
            # In a thread, or Ctrl-C would stop only the server, which would seem to have failed.
            await asyncio.to_thread(lambda: multiprocessing.connection.wait([readiness, process.sentinel]))
            if cause := readiness.recv_bytes().decode() if readiness.poll() else "It was killed.":
                raise CannotStart(cause)
            key = {role: each["key"] for role, each in json.loads(keys.read_text()).items()}
            with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), trust_env=False) as client:
                headers = {"Authorization": f"Bearer {key['management']}"}
                (described,) = client.get(f"http://localhost/models/{model['modelName']}", headers=headers).json()
            yield TrialServer(socket, key["inference"], described.get("notCompiled"))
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
            **dict.fromkeys(("model_store", "servers", "ray_address", "join", "quantize", "workflow_store")),
            **{"hf_models": [], "reload": False, "access_log": False},
            **{"key_file": keys, "token_expiration_min": 10**6, "disable_token_authorization": False},
            **{"load_models": [], "no_config_snapshots": True, "unregister_model_timeout": 1},
        }
    )


def _serve(handler: LoneHandler, settings: ServerSettings, report: Any) -> None:
    """It reports why it cannot start, or an empty text once it is ready."""

    def stop_with_the_tuner() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    for output in 1, 2:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    threading.Thread(target=stop_with_the_tuner, daemon=True).start()
    try:
        serve(settings, handler, lambda banner: report.send_bytes(b""))
    except ServingError as error:
        report.send_bytes((error.causes[0] if isinstance(error, NoModelLoaded) else str(error)).encode())
