"""A model server as a process of its own. Run as a module, it reads what it is from its standard input."""

import asyncio
import gc
import socket
import sys

import uvloop

from ..logs import log_to_stderr
from ..metrics import MetricStore
from ..model_server.server import ServerConfig
from ..model_server.service import Identity, ModelServerService
from ..transport.credentials import Credentials
from ..transport.framing import unpack
from ..transport.tls import TlsNetwork


async def run_server(listener: socket.socket, identity: Identity, config: ServerConfig, own: Credentials) -> None:
    network = TlsNetwork(own)
    service = ModelServerService(identity, config, network, MetricStore())
    gc.freeze()  # Or full collections would walk every module, between two requests.
    async with asyncio.TaskGroup() as group:
        accepting = group.create_task(network.serve(listener, service))
        await service.run()
        accepting.cancel()


if __name__ == "__main__":
    log_to_stderr()
    arguments = unpack(sys.stdin.buffer.read(), tuple[Identity, ServerConfig, Credentials])
    uvloop.run(run_server(socket.socket(fileno=int(sys.argv[1])), *arguments))
