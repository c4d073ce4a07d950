"""What stands behind the listeners: a model server in the same process, a cluster of our own, or one that we join."""

import asyncio
import os
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, NamedTuple

from .cluster.fleet import Charter
from .cluster.supervisor import Supervisor
from .config.server import ServerSettings, host_and_port
from .errors import SettingError
from .hardware.topology import read_topology
from .master.control import Control, Keys
from .master.embedded import EmbeddedMaster
from .master.startup import LoneHandler
from .metrics import MetricStore
from .model_server.server import ModelServer
from .routing.dispatcher import Dispatcher
from .routing.remote_master import RemoteMaster
from .routing.router import Queues

SECRET_VARIABLE = "KILN_CLUSTER_SECRET"
_LEAST_SECRET = 16


class Backend(NamedTuple):
    control: Control
    queues: Queues
    start: Callable[[], Awaitable[Any]]  # Until the models are known.
    duties: list[Coroutine[Any, Any, None]]  # They run until they are cancelled.
    abort: Callable[[], None]
    close: Callable[[asyncio.Event], Awaitable[None]]
    addresses: dict[str, str]


def embedded(settings: ServerSettings, handler: LoneHandler | None, metrics: MetricStore, scratch: Path) -> Backend:
    server = ModelServer(read_topology(most_gpus=settings.number_of_gpu), settings, metrics)
    master = EmbeddedMaster(settings, server, scratch)

    async def close(cut_short: asyncio.Event) -> None:
        await server.close(settings.unregister_model_timeout)

    return Backend(master, server, lambda: master.start(handler), [server.watch()], server.abort, close, {})


def own_cluster(
    settings: ServerSettings, handler: LoneHandler | None, metrics: MetricStore, scratch: Path, keys: Keys | None
) -> Backend:
    secret = _given_secret() or secrets.token_hex(32)
    supervisor = Supervisor(Charter(settings, handler, scratch, secret, secrets.token_hex(8), keys))
    dispatcher = Dispatcher(secret, metrics)
    master = RemoteMaster(supervisor.address, secret, dispatcher, gathers_metrics=True)
    supervising = asyncio.create_task(supervisor.run())

    async def supervise() -> None:
        await supervising

    async def close(cut_short: asyncio.Event) -> None:
        supervising.cancel()
        await supervisor.stop(cut_short)

    addresses = {"master": host_and_port(*supervisor.address)}
    return Backend(
        master, dispatcher, master.is_up.wait, [supervise(), master.follow()], dispatcher.abort, close, addresses
    )


def joined_cluster(settings: ServerSettings, metrics: MetricStore) -> Backend:
    assert settings.join
    if not (secret := _given_secret()):
        raise SettingError(f"To join, set {SECRET_VARIABLE} to the same secret here and where the cluster is started.")
    dispatcher, address = Dispatcher(secret, metrics), host_and_port(*settings.join)
    master = RemoteMaster(settings.join, secret, dispatcher, gathers_metrics=False)

    async def close(cut_short: asyncio.Event) -> None:
        """The cluster goes on."""

    return Backend(master, dispatcher, master.join, [master.follow()], dispatcher.abort, close, {"master": address})


def _given_secret() -> str | None:
    secret = os.environ.pop(SECRET_VARIABLE, "").strip()  # Handlers must not inherit it.
    if secret and len(secret) < _LEAST_SECRET:
        raise SettingError(f"{SECRET_VARIABLE} lets its holder run code. Give it {_LEAST_SECRET} characters or more.")
    return secret or None
