"""One machine's master, router and model server, from the start to the last answer."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import uvloop

from .archives.manifest import Archive
from .config.server import ServerSettings
from .errors import ServingError, SettingError
from .greeting import greeting
from .hardware.shares import divide
from .hardware.topology import pin, read_topology
from .master.master import Master
from .master.state import Entry
from .metrics import MetricStore
from .model_server.server import ModelServer
from .protocols.listeners import Listeners
from .protocols.tokens import Tokens
from .router import Router

log = logging.getLogger("torchkiln.serve")


class LoneHandler(NamedTuple):
    archive: Archive
    name: str | None
    workers: int | None


def serve(settings: ServerSettings, handler: LoneHandler | None, on_ready: Callable[[str], None]) -> None:
    """Until SIGTERM or SIGINT, which drain the server. A second signal cuts that short."""
    if settings.model_store and not settings.model_store.is_dir():
        raise SettingError(f"The model store {settings.model_store} is not a folder.")
    with tempfile.TemporaryDirectory(prefix="kiln-serve-", ignore_cleanup_errors=True) as scratch:
        uvloop.run(_serve(settings, handler, on_ready, Path(scratch)))


async def _serve(
    settings: ServerSettings, handler: LoneHandler | None, on_ready: Callable[[str], None], scratch: Path
) -> None:
    metrics = MetricStore()
    server = _model_server(settings, metrics)
    master = Master(settings, server, scratch)
    loop, stop, cut_short = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def end_drain() -> None:
        server.abort()
        cut_short.set()

    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, lambda: end_drain() if stop.is_set() else stop.set())

    async def start(listeners: Listeners, tokens: Tokens | None) -> None:
        if handler:
            await master.start_with(
                handler.archive, Entry(url=str(handler.archive.folder), name=handler.name), handler.workers
            )
        else:
            await master.start()
        await listeners.start(master, Router(master.registry, server, metrics), metrics, tokens)
        models = list(master.registry)
        if models:
            log.info("Loading %s.", ", ".join(" ".join(model.key) for model in models))
        loaded = []
        for model in models:
            with contextlib.suppress(ServingError):  # Its traceback is in the log already.
                await server.settled(model.key)
                loaded.append(model)
        if models and not loaded and (handler or settings.load_models):
            raise ServingError("No model could be loaded.")
        gc.freeze()  # Or full collections would walk every module, between two requests.
        on_ready(greeting(loaded, listeners.addresses, tokens, show_key=bool(handler)))
        await stop.wait()

    async with contextlib.AsyncExitStack() as stack:
        watch = asyncio.create_task(server.watch())
        stack.callback(watch.cancel)
        stack.push_async_callback(server.close, settings.unregister_model_timeout)
        listeners = Listeners(settings)
        stack.push_async_callback(listeners.stop, cut_short)
        # One deadline for both the clients and the workers.
        stack.callback(loop.call_later, settings.unregister_model_timeout, end_drain)
        tokens = (
            None if settings.disable_token_authorization else Tokens(settings.key_file, settings.token_expiration_min)
        )
        if tokens:
            stack.callback(tokens.close)
        life = asyncio.create_task(start(listeners, tokens))
        stack.callback(life.cancel)
        done, _ = await asyncio.wait(
            [life, watch, asyncio.create_task(stop.wait())], return_when=asyncio.FIRST_COMPLETED
        )
        for task in done:
            task.result()
        log.info("Stopping, once the requests at hand are answered.")


def _model_server(settings: ServerSettings, metrics: MetricStore) -> ModelServer:
    topology = read_topology()
    if settings.number_of_gpu is not None:
        topology = dataclasses.replace(topology, gpus=min(topology.gpus, settings.number_of_gpu))
    division = divide(topology, settings.task_affinity_isolation)
    if division.remark:
        log.warning("%s", division.remark)
    pin(os.getpid(), division.communication)
    return ModelServer(topology, division, settings.batch_op_scheduling, metrics)
