"""`torchkiln serve`'s own process, from the start to the last answer: a front end, a router, and their cluster."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import uvloop

from ..config.server import ServerSettings, host_and_port
from ..errors import NoModelLoaded, ServingError, SettingError
from ..frontend.access_log import AccessLog
from ..frontend.lasting_keys import LastingKeys, lasting_keys
from ..frontend.listeners import Listeners
from ..frontend.tokens import Tokens
from ..master.fleet import ClusterConfig
from ..master.startup import LoneHandler
from ..metrics import MetricStore
from ..routing.router import Router
from ..transport.records import Model
from .banner import banner
from .embedded import EmbeddedCluster
from .supervisor import Supervisor

log = logging.getLogger("torchkiln.serve")

_SECRET_VARIABLE = "KILN_CLUSTER_SECRET"
_MIN_SECRET = 16


def serve(settings: ServerSettings, handler: LoneHandler | None, on_ready: Callable[[str], None]) -> None:
    """Until SIGTERM or SIGINT, which drain the server. A second signal cuts that short."""
    if settings.model_store and not settings.model_store.is_dir() and not settings.join:
        raise SettingError(f"The model store {settings.model_store} is not a folder.")
    lasting = lasting_keys(settings, os.environ)
    with tempfile.TemporaryDirectory(prefix="kiln-serve-", ignore_cleanup_errors=True) as scratch:
        config = ClusterConfig(settings, handler, Path(scratch), _secret(settings), secrets.token_hex(8), None)
        uvloop.run(_serve(config, lasting, on_ready))


def _secret(settings: ServerSettings) -> str:
    secret = os.environ.pop(_SECRET_VARIABLE, "").strip()  # Handlers must not inherit it.
    if settings.is_cluster and 0 < len(secret) < _MIN_SECRET:
        raise SettingError(f"{_SECRET_VARIABLE} lets its holder run code. Give it {_MIN_SECRET} characters or more.")
    if settings.join and not secret:
        raise SettingError(f"To join, set {_SECRET_VARIABLE} to the same secret here and where the cluster is started.")
    return secret or secrets.token_hex(32)


async def _serve(config: ClusterConfig, lasting: dict[str, LastingKeys], on_ready: Callable[[str], None]) -> None:
    settings, listeners = config.settings, Listeners(config.settings)
    loop, stop, cut_short = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def end_drain() -> None:
        router.abort()
        cut_short.set()

    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, lambda: end_drain() if stop.is_set() else stop.set())

    async def start(tokens: Tokens | None, access_log: AccessLog | None) -> None:
        await (router.master.join() if settings.join else router.master.is_up.wait())
        if tokens:
            _follow_keys(router, tokens)
        await listeners.start(router, tokens, access_log)
        is_named = bool(config.handler or settings.load_models or settings.hf_models)
        models = list(router.registry) if settings.join else await _load(router, is_named)
        gc.freeze()  # Or full collections would walk every module, between two requests.
        master = {"master": host_and_port(*router.master.address)} if settings.is_cluster else {}
        on_ready(banner(models, listeners.addresses | master, tokens))
        await stop.wait()

    async with contextlib.AsyncExitStack() as stack:
        stack.callback(listeners.close)
        tokens = access_log = None
        if not settings.disable_token_authorization:
            tokens = _tokens(config, lasting)
            stack.callback(tokens.close)
        if settings.access_log:
            access_log = AccessLog(sys.stdout.fileno(), tokens)
            stack.callback(access_log.close)
        router, cluster = _connect(config._replace(keys=tokens.keys if tokens else None))
        duties = [asyncio.create_task(each.run()) for each in (router, cluster) if each]
        duties += [asyncio.create_task(keys.follow_file()) for keys in lasting.values() if keys.path]
        for duty in duties:
            stack.callback(duty.cancel)
        if cluster:
            stack.push_async_callback(cluster.stop, cut_short)
        stack.push_async_callback(listeners.stop, cut_short)
        # One deadline for both the clients and the workers.
        stack.callback(loop.call_later, settings.unregister_model_timeout, end_drain)
        life = asyncio.create_task(start(tokens, access_log))
        stack.callback(life.cancel)
        done, _ = await asyncio.wait([life, *duties, asyncio.create_task(stop.wait())], return_when="FIRST_COMPLETED")
        for task in done:
            task.result()
        log.info("Stopping, once the requests at hand are answered.")


def _tokens(config: ClusterConfig, lasting: dict[str, LastingKeys]) -> Tokens:
    """With lasting keys, a read-only working directory, as in a container, does without the hourly keys' file."""
    settings, minutes = config.settings, config.settings.token_expiration_min
    try:
        return Tokens(None if settings.join else settings.key_file, minutes, config.secret, lasting)
    except SettingError as error:
        if not lasting or "key_file" in settings.model_fields_set:
            raise
        log.warning("Only the lasting keys can be used, since %s", error)
        return Tokens(None, minutes, config.secret, lasting)


def _connect(config: ClusterConfig) -> tuple[Router, EmbeddedCluster | Supervisor | None]:
    """A router, and the cluster behind it if that is this command's to run."""
    settings, metrics = config.settings, MetricStore()
    if not settings.is_cluster:
        embedded = EmbeddedCluster(config, metrics)
        return Router(embedded.network, embedded.address, metrics), embedded
    from ..transport.credentials import Authority  # A lone server starts sooner without cryptography.
    from ..transport.tls import TlsNetwork

    network = TlsNetwork(Authority(config.secret).new_credentials())
    if settings.join:
        return Router(network, settings.join, metrics), None
    supervisor = Supervisor(config)
    return Router(network, supervisor.address, metrics), supervisor


def _follow_keys(router: Router, tokens: Tokens) -> None:
    """All routers of a cluster that ask for keys take the same ones."""
    if not router.keys:
        raise SettingError(
            "The cluster was started without keys, so it has none for this router to ask for. "
            "Start the cluster with keys, or pass --disable-token-auth here too."
        )
    tokens.adopt(router.keys)
    router.on_keys = tokens.follow


async def _load(router: Router, is_named: bool) -> list[Model]:
    """The models that have all their workers, or at least some. Of those that the command names, one must."""
    models, loaded, causes = list(router.registry), [], []
    if models:
        log.info("Loading %s.", ", ".join(" ".join(model.key) for model in models))
    for model in models:
        try:
            await router.master.settled(model.key)
        except ServingError as error:  # It is in the log already.
            if model.key not in router.replica_sets or not router.readiness(model.key)[0]:
                causes.append(str(error))
                continue
        loaded.append(model)
    if models and is_named and not loaded:
        raise NoModelLoaded(causes)
    return loaded
