"""Counts the requests that are lost while a process of the server is killed, or paused for good."""

import argparse
import asyncio
import json
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import uvloop

from torchkiln.serving.archives.packing import pack

from ..tables import Rows, print_markdown
from . import servers

_HANDLER = """
idempotent = True
def handle(rows, context):
    return [row["body"] for row in rows or ()]
"""
_CONNECTIONS = 16


async def _send(address: str, count: int, rate: float, victim: psutil.Process, fault: int) -> tuple[int, float]:
    """The requests without their own answer, and the longest wait. The fault comes after a tenth of them."""
    url, numbers, started, right, longest = urlsplit(address), iter(range(count)), time.monotonic(), 0, 0.0

    async def keep_sending() -> None:
        nonlocal right, longest
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        for number in numbers:
            await asyncio.sleep(started + number / rate - time.monotonic())
            body, sent = json.dumps([number]).encode(), time.monotonic()
            head = b"POST /predictions/echo HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
            writer.write(head % len(body) + body)
            if number == count // 10:
                victim.send_signal(fault)
            lines = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(lines.partition(b"content-length:")[2].split()[0]))
            right += b" 200 " in lines[:15] and json.loads(answer) == [number]
            longest = max(longest, time.monotonic() - sent)
        writer.close()

    await asyncio.wait_for(asyncio.gather(*(keep_sending() for _ in range(_CONNECTIONS))), 600)
    return count - right, longest


def trial(folder: Path, fleet: Sequence[str], role: str, fault: int, count: int, seconds: float) -> tuple[int, float]:
    flags = "--model-store", "store", "--models", "all", "--workers", 2, "--disable-token-auth", "--ncs"
    with servers.kiln(folder, *flags, "--set", "default_response_timeout=5", *fleet) as server:
        status = httpx.get(f"{server.addresses['management']}/status").json()
        first = status["servers"][0]
        roles = {"worker": first["models"][0]["workers"][0], "model server": first, "master": status["master"]}
        victim = psutil.Process(roles[role]["pid"])
        lost, longest = uvloop.run(_send(server.addresses["inference"], count, count / seconds, victim, fault))
        if victim.is_running():
            victim.kill()
    return lost, longest


def rows(folder: Path, count: int, seconds: float) -> Rows:
    yield ["server", "process", "fault", f"lost of {count:,}", "longest wait, s"]
    cluster = "--servers", "2"
    for fleet, role in ((), "worker"), (cluster, "worker"), (cluster, "model server"), (cluster, "master"):
        for word, fault in {"killed": signal.SIGKILL, "paused": signal.SIGSTOP}.items():
            lost, longest = trial(folder, fleet, role, fault, count, seconds)
            yield [" ".join(fleet) or "one process", role, word, str(lost), longest]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.faults", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=14, help="long enough to replace a paused process")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        (handler := Path(folder, "echo.py")).write_text(_HANDLER)
        pack("echo", "1.0", str(handler), {}, [], Path(folder, "store"))
        print_markdown(rows(Path(folder), options.requests, options.seconds))


if __name__ == "__main__":
    main()
