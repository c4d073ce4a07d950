"""Starts torchkiln's server or a peer on free loopback ports. The tests use it too."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_NO_LOGS = '<Configuration><Loggers><Root level="off"/></Loggers></Configuration>'


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log_file: Path
    addresses: dict[str, str]  # By API, as torchkiln prints them.

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.process.pid)
            return [own, *own.children(recursive=True)]
        return []

    def wait_for(self, condition: Callable[[], Any], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not get there. Its log:\n{self.log}")
            time.sleep(0.02)


@contextlib.contextmanager
def _running(command: Sequence[Any], folder: Path, environment: Mapping[str, str], patience: float) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile("ab", suffix=".log") as log:
        environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", **environment}
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
        server = Server(process, Path(log.name), {})
        try:
            yield server
        finally:
            family = server.processes() if process.poll() is None else []
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(patience)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


@contextlib.contextmanager
def kiln(folder: Path, *arguments: Any, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    command = [sys.executable, "-P", "-m", "torchkiln.cli", "serve", "--port", "0", *arguments]
    with _running(command, folder, environment or {}, patience=10) as server:
        server.wait_for(lambda: "Try it" in server.log)
        server.addresses = dict(re.findall(r"(?m)^  ((?:gRPC )?\w+)  +(\S+)$", server.log))
        yield server


@contextlib.contextmanager
def llama_server(model: Path, slots: int, context: int) -> Iterator[Server]:
    """With its prompt cache, which is on by default. `context` is for each slot."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port, "--offline", "--no-webui"]
    command += ["--parallel", slots, "--ctx-size", slots * context, "--threads", len(os.sched_getaffinity(0))]
    with _running(command, model.parent, {}, patience=10) as server:
        server.addresses = {"inference": f"http://127.0.0.1:{port}"}
        server.wait_for(lambda: "listening on" in server.log.partition("model loaded")[2])
        yield server


@contextlib.contextmanager
def torchserve(folder: Path, settings: Mapping[str, Any], *arguments: Any) -> Iterator[Server]:
    """With its logs off. It may still be loading its models."""
    with contextlib.ExitStack() as holders:
        ports = [holders.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(5)]
    addresses = {api: f"http://127.0.0.1:{port}" for api, port in zip(("inference", "management", "metrics"), ports)}
    properties = {f"{api}_address": address for api, address in addresses.items()}
    properties |= {"grpc_inference_port": ports[3], "grpc_management_port": ports[4], "disable_system_metrics": "true"}
    (folder / "torchserve.properties").write_text(
        "".join(f"{key}={value}\n" for key, value in {**properties, **settings}.items())
    )
    (folder / "no-logs.xml").write_text(_NO_LOGS)
    command = [sys.executable, "-c", "import ts.model_server as m; m.start()", "--start", "--foreground", "--ncs"]
    command += ["--ts-config", "torchserve.properties", "--log-config", "no-logs.xml", *arguments]

    def is_listening(port: int) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    # It keeps its process number and its workers' sockets there, under names that another one would use too.
    with (
        tempfile.TemporaryDirectory() as scratch,
        _running(command, folder, {"TMPDIR": scratch, "TEMP": scratch}, 0) as server,
    ):
        server.addresses = addresses | {
            "gRPC inference": f"127.0.0.1:{ports[3]}",
            "gRPC management": f"127.0.0.1:{ports[4]}",
        }
        server.wait_for(lambda: all(map(is_listening, ports)))
        yield server
