"""Puts the APIs on their addresses."""

import asyncio
import contextlib
import functools
import resource
import socket
import ssl
from pathlib import Path
from typing import Any

import grpc
from starlette.middleware.cors import CORSMiddleware

from ..config.server import Address, ServerSettings, host_and_port
from ..errors import SettingError
from ..routing.router import Router
from ..transport.sockets import listen
from .access_log import AccessLog
from .grpc.open_inference import OpenInferenceService
from .grpc.service import handlers
from .grpc.torchserve import InferenceService, ManagementService
from .http.app import Routes, make_app
from .http.connection import HttpServer
from .http.exchange import Exchange
from .http.inference import InferenceRoutes, probe_routes
from .http.logged_connection import LoggedConnection
from .http.management import ManagementRoutes, metrics_routes, token_routes
from .http.openai import OpenAiRoutes
from .http.predictions import ShortCut
from .http.workflows import workflow_routes
from .tokens import Tokens

_MAX_FILES = 1 << 16
_LAST_WORDS_SECONDS = 0.5  # For the refusals of a drain that was cut short to go out.


class Listeners:
    """Takes its HTTP ports when made, so that a second server fails before it has touched the first one's files."""

    def __init__(self, settings: ServerSettings) -> None:
        self.addresses: dict[str, str] = {}  # By API, with the ports that they got.
        self._settings = settings
        self._sockets: dict[str, socket.socket] = {}
        self._http: list[HttpServer] = []
        self._grpc: list[Any] = []
        self._tls = _tls_context(settings)
        _allow_many_connections()
        wanted = {"inference": settings.inference_address, "management": settings.management_address}
        if settings.enable_metrics_api:
            wanted["metrics"] = settings.metrics_address
        for api, address in wanted.items():
            if str(address) not in self._sockets:
                listener = _listen(api, address)
                address = address if address.scheme == "unix" else address._replace(port=listener.getsockname()[1])
                self._sockets[str(address)] = listener
            self.addresses[api] = str(address)

    async def start(self, router: Router, tokens: Tokens | None, access_log: AccessLog | None) -> None:
        settings, predicting = self._settings, (OpenInferenceService(router), InferenceService(router))
        offer = functools.partial(handlers, tokens=tokens, new_id=router.new_id, access_log=access_log)
        inference = [each for service in predicting for each in offer(service, "inference")]
        managing = offer(ManagementService(router, settings.enable_model_api), "management")
        connect = functools.partial(LoggedConnection, access_log=access_log) if access_log else None
        await self._start_grpc("inference", settings.grpc_inference_address, settings.grpc_inference_port, inference)
        await self._start_grpc("management", settings.grpc_management_address, settings.grpc_management_port, managing)
        for address, listener in self._sockets.items():
            server = self._http_server([api for api, own in self.addresses.items() if own == address], router, tokens)
            await server.start(listener, self._tls if address.startswith("https") else None, connect)
            self._http.append(server)

    async def stop(self, cut_short: asyncio.Event) -> None:
        """Takes no more requests, and waits for the answers to those that it has."""
        timeout = self._settings.unregister_model_timeout + _LAST_WORDS_SECONDS
        hanging_up = asyncio.create_task(self._hang_up_after(cut_short))
        await asyncio.gather(*(each.stop(timeout) for each in self._grpc), *(each.stop() for each in self._http))
        hanging_up.cancel()

    def close(self) -> None:
        for address, listener in self._sockets.items():
            listener.close()
            if address.startswith("unix:"):
                Path(address.removeprefix("unix:")).unlink(missing_ok=True)

    async def _hang_up_after(self, cut_short: asyncio.Event) -> None:
        """On clients that neither finish their request nor read their answer."""
        await cut_short.wait()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for server in self._http:
            server.drop_connections()
        await asyncio.gather(*(server.stop(None) for server in self._grpc))

    def _http_server(self, apis: list[str], router: Router, tokens: Tokens | None) -> HttpServer:
        settings, max_bytes, groups = self._settings, int(self._settings.max_request_size), list[Routes]()
        if "inference" in apis:
            groups.append(InferenceRoutes(router, tokens, max_bytes))
        if "management" in apis:
            groups.append(ManagementRoutes(router, tokens, settings.enable_model_api))
            groups += [token_routes(router, tokens)] if tokens else []
        groups += workflow_routes(router, tokens, settings, apis)
        if "inference" in apis:  # These come last, since one of KServe's routes has the same path.
            groups += [OpenAiRoutes(router, tokens), probe_routes(router)]
        if "metrics" in apis:
            groups.append(metrics_routes(router, gathers=settings.is_cluster and not settings.join))
        role: Any = apis[0]
        app = make_app(groups, Routes(None if role == "metrics" else tokens, role))
        if settings.cors_allowed_origin:
            cors = settings.cors_allowed_origin, settings.cors_allowed_methods, settings.cors_allowed_headers
            app.add_middleware(CORSMiddleware, *cors)
        short_cut = ShortCut(router, tokens, max_bytes) if "inference" in apis else None

        def handle(exchange: Exchange) -> None:
            if not (short_cut and short_cut.take(exchange)):
                exchange.run(app)

        return HttpServer(handle, router.new_id, router.metrics, max_bytes)

    async def _start_grpc(self, api: str, host: str, port: int, services: list[Any]) -> None:
        settings, target = self._settings, host_and_port(host, port)
        # By default a second server would share the port, and take half of the calls.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", int(settings.max_request_size))]
        server = grpc.aio.server(handlers=services, options=options)
        try:
            if settings.enable_grpc_ssl and settings.private_key_file and settings.certificate_file:
                pair = settings.private_key_file.read_bytes(), settings.certificate_file.read_bytes()
                port = server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(target)
        except RuntimeError:
            raise SettingError(f"gRPC cannot listen on {target}. Set grpc_{api}_port, or pass --port.") from None
        await server.start()
        self._grpc.append(server)
        self.addresses[f"gRPC {api}"] = host_and_port(host, port)


def _tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if not ((key := settings.private_key_file) and (certificate := settings.certificate_file)):
        return None
    try:
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise SettingError(f"{key} and {certificate} are no unencrypted PEM key and its certificate: {error}") from None
    return context


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would refuse clients, and new workers too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _MAX_FILES:
        with contextlib.suppress(ValueError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _MAX_FILES else _MAX_FILES, hard))


def _listen(api: str, address: Address) -> socket.socket:
    try:
        if address.scheme == "unix":
            _remove_stale_socket(address.host)
        return listen(address.host if address.scheme == "unix" else (address.host, address.port))
    except OSError as error:
        raise SettingError(
            f"Cannot listen on {address}: {error.strerror}. Set {api}_address, or pass --port."
        ) from None


def _remove_stale_socket(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if Path(path).is_socket() and probe.connect_ex(path):
            Path(path).unlink()
