"""The measurements behind the server's choice of plumbing: its links, their encryption, and its HTTP. Needs wrk."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import grpc
import uvicorn
import uvloop

from torchkiln.serving.archives.packing import pack
from torchkiln.serving.frontend.http.connection import HttpServer
from torchkiln.serving.metrics import MetricStore
from torchkiln.serving.transport import framing
from torchkiln.serving.transport.credentials import Authority
from torchkiln.serving.transport.link import Endpoint, Link
from torchkiln.serving.transport.messages import Answer
from torchkiln.serving.transport.sockets import listen
from torchkiln.serving.transport.tls import TlsNetwork
from torchkiln.serving.transport.wire import Reply

from ..tables import Rows, print_markdown
from ..timing import paired_speedup
from . import servers
from .wrk import load

_IN_FLIGHT = 32
_MESSAGE = Answer("0" * 36, Reply(200, bytes(200), {}), True, 0, 0)
# The server has no such setting. As sitecustomize.py, this takes TLS off the links of all its processes.
_WITHOUT_TLS = """
from torchkiln.serving.transport import tls
tls.TlsNetwork.__init__ = lambda self, credentials: vars(self).update(_client=None, _server=None)
tls._agreed_protocol = lambda transport: tls.PROTOCOL
"""


class _Bouncer(Endpoint):
    count = 0

    def on_message(self, link: Link, message: Any) -> None:
        self.count += 1
        link.send(message)


async def _tls_link(seconds: int) -> float:
    network, near = TlsNetwork(Authority("benchmark").new_credentials()), _Bouncer()
    with listen(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(network.serve(listener, _Bouncer()))
        link = network.dial(listener.getsockname(), near)
        for _ in range(_IN_FLIGHT):
            link.send(_MESSAGE)
        await asyncio.sleep(seconds)
        link.close()
        serving.cancel()
        await asyncio.wait([serving])
    return near.count


async def _grpc_stream(seconds: int) -> float:
    """In its favour, without TLS and without decoding."""

    async def echo(messages: AsyncIterator[bytes], call: Any) -> None:
        async for message in messages:
            await call.write(message)

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Link", methods)])
    port, count, end = server.add_insecure_port("127.0.0.1:0"), 0, time.monotonic() + seconds
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/Link/Echo")()
        for _ in range(_IN_FLIGHT):
            await call.write(framing.pack(_MESSAGE))
        while time.monotonic() < end:
            await call.write(await call.read())
            count += 1
        await call.done_writing()
        while await call.read():
            pass
    await server.stop(None)
    return count


async def _our_http(seconds: int) -> float:
    server = HttpServer(lambda exchange: exchange.respond(200, (), b"[]"), lambda: "id", MetricStore(), 1 << 20)
    await server.start(listener := listen(("127.0.0.1", 0)), None)
    result = await asyncio.to_thread(load, f"http://127.0.0.1:{listener.getsockname()[1]}/", _IN_FLIGHT, seconds)
    await server.stop()
    return result.requests


async def _uvicorn(seconds: int) -> float:
    async def app(scope: Any, receive: Any, send: Any) -> None:
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"[]"})

    lean = {"access_log": False, "proxy_headers": False, "server_header": False, "date_header": False}
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error", **lean))  # type: ignore[arg-type]
    serving = asyncio.create_task(server.serve([listener := listen(("127.0.0.1", 0))]))
    result = await asyncio.to_thread(load, f"http://127.0.0.1:{listener.getsockname()[1]}/", _IN_FLIGHT, seconds)
    server.should_exit = True
    await serving
    return result.requests


def rows(folder: Path, rounds: int, seconds: int) -> Rows:
    def compare(title: str, ours: Callable[[], float], other: Callable[[], float]) -> list[Any]:
        rates: dict[Any, list[float]] = {ours: [], other: []}
        for turn in range(rounds):
            for side in (ours, other) if turn % 2 else (other, ours):
                rates[side].append(side())
        return [title, *map(statistics.median, rates.values()), paired_speedup(rates[ours], rates[other])]

    def in_process(count: Callable[[int], Awaitable[float]]) -> Callable[[], float]:
        return lambda: uvloop.run(count(seconds)) / seconds  # type: ignore[arg-type]

    def through(server: servers.Server, *headers: str) -> Callable[[], float]:
        return lambda: load(f"{server.addresses['inference']}/predictions/mlp", _IN_FLIGHT, seconds, *headers).rate

    yield ["a second", "ours", "the other", "ratio"]
    yield compare("round trips: our link, and a gRPC stream", in_process(_tls_link), in_process(_grpc_stream))
    yield compare("empty answers: our connections, and uvicorn", in_process(_our_http), in_process(_uvicorn))
    (config := folder / "model-config.yaml").write_text("minWorkers: 1\nbatchSize: 16\n")
    pack("mlp", "1.0", str(Path(__file__).with_name("mlp_handler.py")), {"configFile": config}, [], folder / "store")
    flags = "--model-store", "store", "--models", "all", "--disable-token-auth", "--ncs"
    with servers.kiln(folder, *flags) as server:
        yield compare("predictions: the short cut, and FastAPI", through(server), through(server, "Origin: null"))
    (folder / "sitecustomize.py").write_text(_WITHOUT_TLS)
    plain = {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
    cluster = folder, *flags, "--servers", 1
    with servers.kiln(*cluster) as encrypted, servers.kiln(*cluster, environment=plain) as bare:
        yield compare("predictions in a cluster: with TLS, and without", through(encrypted), through(bare))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving.transport", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side (default: %(default)s)")
    parser.add_argument("--seconds", type=int, default=1, help="of each turn (default: %(default)s)")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        print_markdown(rows(Path(folder), options.rounds, options.seconds))


if __name__ == "__main__":
    main()
