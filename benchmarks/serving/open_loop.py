"""Bursty requests that go out on time, whether or not earlier ones have been answered."""

import asyncio
import json
import random
import re
import time
from typing import NamedTuple

_HEAD = b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
_MEAN_BURST = 2
_GAP_SECONDS = 0.001  # Within a burst, on average.
_WORK_SECONDS = 0.006, 0.010
_PATIENCE_SECONDS = 60


class Arrival(NamedTuple):
    at: float
    work: float


def bursty_arrivals(draw: random.Random, rate: float, seconds: float) -> list[Arrival]:
    """Bursts come as a Poisson process, and their sizes are geometric."""
    arrivals, start = [], 0.0
    while (start := start + draw.expovariate(rate / _MEAN_BURST)) < seconds:
        arrivals.append(Arrival(start, draw.uniform(*_WORK_SECONDS)))
        while draw.random() > 1 / _MEAN_BURST:
            arrivals.append(Arrival(arrivals[-1].at + draw.expovariate(1 / _GAP_SECONDS), draw.uniform(*_WORK_SECONDS)))
    return sorted(arrivals)


async def send_all(port: int, path: str, arrivals: list[Arrival]) -> list[float]:
    """Each latency counts from when its request was due. It speaks bare HTTP, to leave the cores to the servers."""
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(number: int, due: float, work: float) -> float:
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps({"number": number, "seconds": work}).encode()
        writer.write(_HEAD % (path.encode(), len(body)) + body)
        head = await reader.readuntil(b"\r\n\r\n")
        answer = await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
        if head.split()[1] != b"200" or int(answer) != number:
            raise RuntimeError(f"Request {number} got {head + answer!r}")
        idle.append((reader, writer))
        return time.perf_counter() - due

    started, tasks = time.perf_counter(), []
    for number, (at, work) in enumerate(arrivals):
        await asyncio.sleep(started + at - time.perf_counter())
        tasks.append(asyncio.create_task(send(number, started + at, work)))
    latencies = await asyncio.wait_for(asyncio.gather(*tasks), _PATIENCE_SECONDS)
    for _, writer in idle:
        writer.close()
    return latencies
