"""A cluster's master as a process, which the supervisor starts and talks to on its standard input."""

import asyncio
import importlib.util
import logging
import os
import pickle
import socket
import sys

import uvloop

from ..errors import ServingError, SettingError
from ..logs import log_to_stderr
from ..master.fleet import ClusterConfig, Fleet
from ..master.service import MasterService
from ..transport.credentials import Authority
from ..transport.tls import TlsNetwork
from .local_fleet import LocalFleet
from .supervisor import HEARTBEAT, HEARTBEAT_SECONDS, REFUSAL, STOP

log = logging.getLogger("torchkiln.serve")


async def _run(config: ClusterConfig, listener: socket.socket, commands: asyncio.StreamReader) -> None:
    authority, cut_short = Authority(config.secret), asyncio.Event()
    network = TlsNetwork(authority.new_credentials())
    master = MasterService(config, network, _fleet(config, authority))

    async def live() -> None:
        await master.start()
        await asyncio.gather(master.scheduler.run(), network.serve(listener, master))

    beating = asyncio.create_task(_beat(config))
    life, command = asyncio.create_task(live()), asyncio.create_task(commands.read(1))
    await asyncio.wait([life, command], return_when=asyncio.FIRST_COMPLETED)
    if life.done():
        if isinstance(life.exception(), ServingError):  # The models cannot be opened, so there will be no cluster.
            await master.scheduler.close(0)
        return life.result()
    life.cancel()
    if command.result() == STOP:
        (command := asyncio.create_task(commands.read(1))).add_done_callback(lambda _: cut_short.set())
        await master.stop(cut_short)
    else:
        beating.cancel()
        await asyncio.sleep(0.2)  # The command was killed. Its own router's link is closing too.
        if master.routers:
            log.warning("The servers go on without a master, for the routers that have joined.")
        else:
            await master.scheduler.close(0)


async def _beat(config: ClusterConfig) -> None:
    while True:
        (config.scratch / HEARTBEAT).touch()
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _fleet(config: ClusterConfig, authority: Authority) -> Fleet:
    if config.settings.ray_address is None:
        return LocalFleet(config, authority)
    if not importlib.util.find_spec("ray"):
        raise SettingError("--ray needs Ray: pip install 'torchkiln[ray]'")
    # Under `uv run`, Ray would upload the whole current folder, with its secrets. It reads this when it is imported.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    from .ray_fleet import RayFleet

    return RayFleet(config, authority)


async def _main() -> None:
    commands = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    config = pickle.loads(await commands.readexactly(int(await commands.readline())))
    try:
        await _run(config, socket.socket(fileno=int(sys.argv[1])), commands)
    except ServingError as error:
        (config.scratch / REFUSAL).write_text(str(error))


if __name__ == "__main__":
    log_to_stderr()
    uvloop.run(_main())
