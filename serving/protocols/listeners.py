"""Puts the APIs on their addresses."""

import asyncio
import contextlib
import resource
import socket
import ssl
from pathlib import Path
from typing import Any

import grpc
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..config.server import Address, ServerSettings, host_and_port
from ..errors import SettingError
from ..master.control import Control
from ..metrics import MetricStore
from ..routing.router import Router
from .grpc.open_inference import OpenInferenceService
from .grpc.service import service
from .grpc.torchserve import InferenceService, ManagementService
from .http.app import App, Route
from .http.connections import HttpServer
from .http.inference import InferenceRoutes
from .http.management import ManagementRoutes, metrics_routes
from .http.openapi import description_routes
from .management import Management
from .tokens import Tokens

_BACKLOG = 2048
_MOST_FILES = 1 << 16
_LAST_WORDS_SECONDS = 0.5  # For the refusals of a drain that was cut short to go out.


class Listeners:
    """Takes its HTTP ports when made, so that a second server fails before it has touched the first one's files."""

    def __init__(self, settings: ServerSettings) -> None:
        self.addresses: dict[str, str] = {}  # By API, with the ports that they got.
        self._settings = settings
        self._sockets: dict[str, socket.socket] = {}
        self._http: list[tuple[HttpServer, asyncio.Task[None]]] = []
        self._grpc: list[Any] = []
        self._check_certificate()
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

    async def start(self, master: Control, router: Router, metrics: MetricStore, tokens: Tokens | None) -> None:
        settings, management = self._settings, Management(master, router, metrics)
        open_inference, inference = OpenInferenceService(master, router), InferenceService(master, router)
        inference_services = [
            service(name, open_inference.methods(), tokens, "inference") for name in open_inference.names
        ]
        inference_services.append(service(inference.name, inference.methods(), tokens, "inference"))
        managing = ManagementService(management, settings.enable_model_api)
        management_services = [service(managing.name, managing.methods(), tokens, "management")]
        await self._start_grpc(
            "inference", settings.grpc_inference_address, settings.grpc_inference_port, inference_services
        )
        await self._start_grpc(
            "management", settings.grpc_management_address, settings.grpc_management_port, management_services
        )

        routes = {
            "inference": InferenceRoutes(master, router, settings.max_request_size).routes(),
            "management": ManagementRoutes(management, tokens, settings.enable_model_api).routes(),
            "metrics": metrics_routes(master, metrics),
        }
        for address, listener in self._sockets.items():
            own: list[Route] = [route for api in routes if self.addresses.get(api) == address for route in routes[api]]
            own += description_routes(own[:], tokens is not None)
            self._start_http(App(own, tokens, metrics, router.new_id, settings.max_request_size), address, listener)

    async def stop(self, cut_short: asyncio.Event) -> None:
        """Takes no more requests, and waits for the answers to those that it has."""
        for server, _ in self._http:
            server.should_exit = True
        patience = self._settings.unregister_model_timeout + _LAST_WORDS_SECONDS
        impatience = asyncio.create_task(self._hang_up_after(cut_short))
        await asyncio.gather(*(server.stop(patience) for server in self._grpc), *(task for _, task in self._http))
        impatience.cancel()

    def close(self) -> None:
        for address, listener in self._sockets.items():
            listener.close()
            if address.startswith("unix:"):
                Path(address.removeprefix("unix:")).unlink(missing_ok=True)

    async def _hang_up_after(self, cut_short: asyncio.Event) -> None:
        """On clients that neither finish their request nor read their answer."""
        await cut_short.wait()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for server, _ in self._http:
            server.drop_connections()
        await asyncio.gather(*(server.stop(None) for server in self._grpc))

    def _check_certificate(self) -> None:
        key, certificate = self._settings.private_key_file, self._settings.certificate_file
        if key and certificate:
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
            except OSError as error:
                raise SettingError(
                    f"{key} and {certificate} are no unencrypted PEM key and its certificate: {error}"
                ) from None

    def _start_http(self, app: ASGIApp, address: str, listener: socket.socket) -> None:
        settings = self._settings
        if settings.cors_allowed_origin:
            app = CORSMiddleware(
                app, settings.cors_allowed_origin, settings.cors_allowed_methods, settings.cors_allowed_headers
            )
        key, certificate = (
            str(each) if address.startswith("https") else None
            for each in (settings.private_key_file, settings.certificate_file)
        )
        server = HttpServer(app, key, certificate)
        self._http.append((server, asyncio.create_task(server.serve([listener]))))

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


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would refuse clients, and new workers too."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _MOST_FILES:
        with contextlib.suppress(ValueError):  # macOS has a ceiling below its hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < _MOST_FILES else _MOST_FILES, hard))


def _listen(api: str, address: Address) -> socket.socket:
    try:
        if address.scheme == "unix":
            _remove_stale_socket(address.host)
            return socket.create_server(address.host, family=socket.AF_UNIX, backlog=_BACKLOG)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SettingError(
            f"Cannot listen on {address}: {error.strerror}. Set {api}_address, or pass --port."
        ) from None


def _remove_stale_socket(path: str) -> None:
    with socket.socket(socket.AF_UNIX) as probe:
        if Path(path).is_socket() and probe.connect_ex(path):
            Path(path).unlink()
