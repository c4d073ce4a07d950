"""Load on one model. It speaks bare HTTP, since the client shares its cores with the server."""

import asyncio
import contextlib
import math
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import httptools

from ..config.samples import Sample
from ..errors import ServingError

_MAX_OPEN = 512  # Connections, within the usual limit on open files.
_MAX_ANSWERS = 64  # That differ, kept for each sample.
_MIN_REQUESTS = 200  # Fewer say little about a 99th percentile.
_LONGEST_RUN = 10  # In units of the seconds asked for, where those would give too few requests.
_LONE_REQUESTS = 5
_TICK_SECONDS = 0.001  # The event loop spins on a shorter sleep.


class Refused(ServingError):
    """The server answered with an error, or not at all."""


class Run(NamedTuple):
    rate: float  # Requests a second.
    p99: float  # In seconds.


class _Connection(asyncio.Protocol):
    is_lost = False

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answer: asyncio.Future[tuple[int, bytes]] = asyncio.Future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert hasattr(transport, "write")
        self._write, self.close = transport.write, transport.close

    def ask(self, request: bytes) -> asyncio.Future[tuple[int, bytes]]:
        self._answer, self._chunks = asyncio.Future(), list[bytes]()
        self._write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        if not self._answer.done():
            self._answer.set_result((self._parser.get_status_code(), b"".join(self._chunks)))

    def connection_lost(self, error: Exception | None) -> None:
        self.is_lost = True
        if not self._answer.done():
            self._answer.set_result((0, b"The server closed the connection."))


class Client:
    """Sends the samples in turn, and keeps the answers that each has had."""

    def __init__(self, socket: Path, key: str, model: str, samples: Sequence[Sample]) -> None:
        self._socket, self._requests = socket, [_request(sample, key, model) for sample in samples]
        self._idle: list[_Connection] = []
        self._sent = 0
        self.answers: list[set[bytes]] = [set() for _ in samples]

    async def ask(self) -> None:
        sample, self._sent = self._sent % len(self._requests), self._sent + 1
        connection = await self._free_connection()
        try:
            status, body = await connection.ask(self._requests[sample])
        except asyncio.CancelledError:
            connection.close()  # So that the request leaves the queue.
            raise
        self._idle.append(connection)
        if not 200 <= status < 300:
            text = " ".join(body[:500].decode(errors="replace").split())
            raise Refused(f"A request got {status or 'no answer'}: {text}")
        if len(self.answers[sample]) < _MAX_ANSWERS:
            self.answers[sample].add(body)

    async def _free_connection(self) -> _Connection:
        while self._idle:
            if not (connection := self._idle.pop()).is_lost:
                return connection
        try:
            _, connection = await asyncio.get_running_loop().create_unix_connection(_Connection, str(self._socket))
        except OSError as error:
            raise Refused(f"A request got no answer: {error}") from None
        return connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def lone_latency(self) -> float:
        """In seconds: the median, with nothing else to do."""
        latencies = []
        for _ in range(_LONE_REQUESTS):
            started = time.perf_counter()
            await self.ask()
            latencies.append(time.perf_counter() - started)
        return statistics.median(latencies)

    async def saturate(self, connections: int, seconds: float) -> float:
        """Requests a second, when each connection sends its next as soon as it is answered."""
        started, before = time.perf_counter(), self._sent

        async def keep_asking() -> None:
            while time.perf_counter() < started + seconds:
                await self.ask()

        tasks = [asyncio.create_task(keep_asking()) for _ in range(min(connections, _MAX_OPEN))]
        try:
            await asyncio.gather(*tasks)
        finally:
            await _cancel(tasks)
        return (self._sent - before) / (time.perf_counter() - started)

    async def offer(self, rate: float, seconds: float, target: float) -> Run | None:
        """Poisson arrivals that go out whether or not earlier ones are answered. None if p99 misses the target.

        A latency counts from when its request was due, and a request that a full queue refuses is late.
        """
        count = math.ceil(max(rate * seconds, min(_MIN_REQUESTS, rate * seconds * _LONGEST_RUN)))
        latencies: list[float] = []
        tasks: set[asyncio.Task[None]] = set()
        may_be_late = count // 100

        async def send(due: float) -> None:
            nonlocal may_be_late
            latency = math.inf
            with contextlib.suppress(Refused):
                await self.ask()
                latency = time.perf_counter() - due
            latencies.append(latency)
            may_be_late -= latency > target

        draw = random.Random(0)  # Every candidate meets the same bursts.
        gaps = [draw.expovariate(1) for _ in range(count)]
        stretch, due = count / rate / sum(gaps), time.perf_counter()
        try:
            for gap in gaps:
                due += gap * stretch
                if (early := due - time.perf_counter()) > 0:
                    await asyncio.sleep(max(early, _TICK_SECONDS))
                if may_be_late < 0 or len(tasks) >= _MAX_OPEN:
                    return None
                tasks.add(task := asyncio.create_task(send(due)))
                task.add_done_callback(tasks.discard)
            await asyncio.wait(tasks, timeout=target)
            if len(tasks) > may_be_late:
                return None
            return Run(rate, sorted(latencies)[count - count // 100 - 1])
        finally:
            await _cancel(list(tasks))


async def _cancel(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _request(sample: Sample, key: str, model: str) -> bytes:
    head = [f"POST {sample.route(model)} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {key}"]
    head += [f"Content-Type: {sample.media_type}", f"Content-Length: {len(sample.body)}"]
    return "\r\n".join([*head, "", ""]).encode() + sample.body
