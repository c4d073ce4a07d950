"""Puts the app on a port."""

import socket
import ssl
from pathlib import Path

import uvicorn

from ..storage import open_store
from ..storage.certificates import service_context
from ..storage.protocol import TOKEN_VARIABLE, check_token, is_loopback
from ..storage.store import Store
from .app import make_app

_GRACE_SECONDS = 5


class Service:
    """Listens from the moment it is made, and answers while `run` does. With port 0, `url` tells the port it got."""

    def __init__(
        self,
        storage: str | Store,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        certificate: Path | None = None,
        plain_http: bool = False,
    ) -> None:
        """Beyond loopback it speaks TLS, with the token's certificate unless a PEM file gives one and its key."""
        if token:
            check_token(token)
        elif not is_loopback(host):
            raise ValueError(
                f"Other machines could reach {host!r}, so the service needs a token: set {TOKEN_VARIABLE} or --token."
            )
        tls = _tls_context(token if not (plain_http or is_loopback(host)) else None, certificate, plain_http)
        app = make_app(open_store(storage) if isinstance(storage, str) else storage, token)
        self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each body waits for a delayed ACK.
        self.port: int = self._socket.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"
        settings = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        self._server = uvicorn.Server(settings)

    def run(self) -> None:
        """Until `stop` or, in the main thread, a signal."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def _tls_context(token: str | None, certificate: Path | None, plain_http: bool) -> ssl.SSLContext | None:
    if not certificate:
        return service_context(token) if token else None
    if plain_http:
        raise ValueError("Choose one of --certificate and --plain-http.")
    try:
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, password="")
    except OSError as error:
        raise ValueError(f"{certificate} is no PEM file with a certificate and its plain key: {error}") from None
    return context
