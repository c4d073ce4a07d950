"""Who may ask, and how much a request may hold."""

import math
import secrets
from typing import Any

from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from ..storage.protocol import TOKEN_VARIABLE, is_loopback

MAX_BYTES = 8 << 20
DEEPEST = 32


def admit(request: Request, token: str | None) -> None:
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not (secrets.compare_digest(given.encode(), token.encode()) and scheme.lower() == "bearer"):
            message = f"The service's token is missing or wrong. Clients read it from {TOKEN_VARIABLE}."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return
    # A web page can point a name of its own at this machine, but the browser then sends that name.
    host = request.headers.get("host", "").lower()
    if not is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
        raise HTTPException(403, "Without a token, the service answers only as localhost or a loopback address.")


class BoundedRequest(Request):
    """Its body must be JSON that a database can store."""

    async def body(self) -> bytes:
        # Another site's page cannot send this type without the service's consent, which it never gives.
        if self.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "The Content-Type must be application/json.")
        body = bytearray()
        try:
            async for chunk in self.stream():
                body += chunk
                if len(body) > MAX_BYTES:
                    raise HTTPException(413, f"A request holds at most {MAX_BYTES >> 20} MiB.")
            self._parsed = from_json(body)
        except ClientDisconnect:
            raise HTTPException(400, "The request was cut short.") from None
        except ValueError as error:
            raise HTTPException(400, f"The body is not valid JSON: {error}") from None
        _check_storable(self._parsed, DEEPEST)
        return bytes(body)

    async def json(self) -> Any:
        return self._parsed


def _check_storable(value: Any, room: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise HTTPException(400, "Numbers must be finite. A trial whose value is not ends as `infeasible`.")
    if isinstance(value, dict | list):
        if not room:
            raise HTTPException(400, f"The body is nested more than {DEEPEST} deep.")
        for each in value.values() if isinstance(value, dict) else value:
            _check_storable(each, room - 1)
