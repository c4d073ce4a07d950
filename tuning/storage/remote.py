"""A store behind `torchkiln studies serve`."""

import os
import secrets
import time
import weakref
from pathlib import Path
from typing import Any, TypeVar

import httpx
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from ..records import State
from .engine import StorageError
from .protocol import TOKEN_VARIABLE, Problem, check_token, is_loopback
from .store import Additions, Changes, Claim, Grant, StoreUnreachable, StudyRow, UnknownStudy, Update, Write

_Answer = TypeVar("_Answer")
_Written = TypeVar("_Written", bound=Write)
_ERRORS: dict[str, type[Exception]] = {
    "invalid": ValueError,
    "unknown_study": UnknownStudy,
    "unreachable": StoreUnreachable,
    "refused": StorageError,
}
_FROM_A_PROXY = (502, 503, 504)
_TIMEOUTS = httpx.Timeout(150, connect=5).as_dict()  # The service may wait two minutes for its turn at SQLite.
_FIRST_PATIENCE = 3  # An address that has never answered is more likely mistyped than restarting.
_STUDIES, _CHANGES, _GRANT, _STATE = (
    TypeAdapter(list[StudyRow]),
    TypeAdapter(Changes),
    TypeAdapter(Grant),
    TypeAdapter(State),
)
_NOTICES = TypeAdapter(list[str])
_NOTHING: TypeAdapter[None] = TypeAdapter(None)


class Remote:
    """Tries each request again for `patience` seconds, so that workers outlast a restart of the service."""

    address: str | None

    def __init__(self, url: str, patience: float = 30) -> None:
        self.address = self._url = _checked(url)
        self.folder, self._patience, self._has_answered = Path.cwd(), patience, False
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}
        if token := os.environ.get(TOKEN_VARIABLE):
            check_token(token)
            self._headers["Authorization"] = f"Bearer {token}"
        # An httpx.Client would log every heartbeat, and send the token through any proxy in the environment.
        self._ways = _ways_to(parsed := httpx.URL(self._url), token)
        self._port = parsed.port or {"http": 80, "https": 443}[parsed.scheme]
        for _, transport in self._ways:
            weakref.finalize(self, transport.close)

    def studies(self) -> list[StudyRow]:
        return self._ask(_STUDIES, "studies")

    def define(self, name: str, spec: dict[str, Any]) -> list[str]:
        return self._ask(_NOTICES, "define", spec, study=name)

    def changes(self, name: str, since: int) -> Changes:
        return self._ask(_CHANGES, "changes", study=name, since=since)

    def claim(self, name: str, claim: Claim) -> Grant:
        return self._ask(_GRANT, "claim", _keyed(claim), study=name)

    def update(self, name: str, number: int, update: Update) -> State:
        # Only an ending would be answered differently the second time.
        return self._ask(_STATE, "update", _keyed(update) if update.state else update, study=name, number=number)

    def enqueue(self, name: str, additions: Additions) -> None:
        self._ask(_NOTHING, "enqueue", _keyed(additions), study=name)

    def delete(self, name: str, write: Write) -> None:
        self._ask(_NOTHING, "delete", write, study=name)

    def _ask(self, answer: TypeAdapter[_Answer], operation: str, body: Any = None, **query: Any) -> _Answer:
        request = httpx.Request(
            "GET" if body is None else "POST",
            f"{self._url}/api/{operation}",
            params=query,
            headers=self._headers,
            content=None if body is None else to_json(body),
            extensions={"timeout": _TIMEOUTS},
        )
        end, pause = None, 0.02
        while True:
            try:
                return self._ask_once(answer, request)
            except StoreUnreachable:
                patience = self._patience if self._has_answered else min(self._patience, _FIRST_PATIENCE)
                end = end or time.monotonic() + patience
                if time.monotonic() >= end:
                    raise
            time.sleep(pause)
            pause = min(pause * 2, 1)

    def _ask_once(self, answer: TypeAdapter[_Answer], request: httpx.Request) -> _Answer:
        response = self._send(request)
        content = response.content
        try:
            if response.is_success:
                self._has_answered = True
                return answer.validate_json(content)
            problem = Problem.model_validate_json(content)
        except ValidationError as error:
            kind = StoreUnreachable if response.status_code in _FROM_A_PROXY else StorageError
            raise kind(
                f"The answer from {self._url} (HTTP {response.status_code}) is not that of `torchkiln studies serve` "
                "in this version."
            ) from error
        raise _ERRORS[problem.kind](problem.message)

    def _send(self, request: httpx.Request) -> httpx.Response:
        """The way that works stays first."""
        errors = []
        for way in self._ways:
            scheme, transport = way
            request.url = request.url.copy_with(scheme=scheme, port=self._port)
            try:
                (response := transport.handle_request(request)).read()
            except httpx.TransportError as error:
                errors.append(str(error) or type(error).__name__)
                if isinstance(error, httpx.TimeoutException):
                    break
            else:
                self._ways = [way, *(each for each in self._ways if each is not way)]
                return response
        cause = "; ".join(dict.fromkeys(errors))
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            cause = f"its certificate is neither that of {TOKEN_VARIABLE}, nor one that this machine trusts"
        elif "[SSL" in cause:
            cause = f"it does not speak TLS, without which the token goes to no other machine ({cause})"
        raise StoreUnreachable(f"The service at {self._url} does not answer: {cause}")


def _ways_to(url: httpx.URL, token: str | None) -> list[tuple[str, httpx.HTTPTransport]]:
    """Schemes and transports. Whatever the address says, a token leaves this machine only under TLS."""
    is_plain = url.scheme == "http" and (not token or is_loopback(url.host))
    ways = [("http" if is_plain else "https", httpx.HTTPTransport())]
    if token:
        from .certificates import worker_context  # cryptography is slow to import.

        ways.append(("https", httpx.HTTPTransport(verify=worker_context(token))))
    return ways


def _keyed(message: _Written) -> _Written:
    return message.model_copy(update={"key": message.key or secrets.token_hex(16)})


def _checked(text: str) -> str:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise ValueError(f"The storage is not a valid URL: {error}") from None
    if not url.host or url.userinfo or url.query or url.fragment:
        raise ValueError(f"A service's address is like http://host:port. Its token goes in {TOKEN_VARIABLE}.")
    return str(url).rstrip("/")
