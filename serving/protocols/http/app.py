"""Finds a request's route, checks its token, and turns refusals into TorchServe's error bodies."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from ...errors import MethodNotAllowed, ResourceNotFound, ServingError
from ...metrics import HOST_LABELS, MetricStore
from ..tokens import Role, Tokens
from .exchange import ClientLeft, Exchange

NOT_ALLOWED = "Requested method is not allowed, please refer to API document."
_COUNTERS = {kind: (f"Requests{2 if kind < 3 else 4 if kind < 5 else 5}XX", HOST_LABELS) for kind in range(2, 6)}


@dataclass
class Route:
    methods: Sequence[str]
    path: str  # A part in brackets may be left out.
    answer: Callable[..., Awaitable[None]]  # Takes the exchange and the path's fields. Its docstring is for OpenAPI.
    role: Role | None
    query: type[BaseModel] | None = None
    pattern: re.Pattern[str] = field(init=False)

    def __post_init__(self) -> None:
        optional = self.path.replace("[", "(?:").replace("]", ")?")
        self.pattern = re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", optional) + "/?")


class App:
    def __init__(
        self,
        routes: Sequence[Route],
        tokens: Tokens | None,
        metrics: MetricStore,
        new_id: Callable[[], str],
        most_bytes: int,
    ) -> None:
        self._routes, self._tokens, self._metrics = routes, tokens, metrics
        self._new_id, self._most_bytes = new_id, most_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._new_id(), self._most_bytes)
        try:
            route, fields = self._find(scope["method"], scope["path"])
            if self._tokens and route.role:
                self._tokens.check(route.role, exchange.header(b"authorization"))
            await route.answer(exchange, **fields)
        except ServingError as error:
            content = {"code": error.status, "type": error.type_name, "message": str(error)}
            await exchange.respond_json(error.status, content | ({"error": str(error)} if _is_open(scope) else {}))
        except ClientLeft:
            return
        self._metrics.counters[_COUNTERS[exchange.status // 100]] += 1

    def _find(self, method: str, path: str) -> tuple[Route, dict[str, str]]:
        is_known = False
        for route in self._routes:
            if match := route.pattern.fullmatch(path):
                if method in route.methods:
                    return route, match.groupdict()
                is_known = True
        if is_known:
            raise MethodNotAllowed(NOT_ALLOWED)
        raise ResourceNotFound("Requested resource is not found, please refer to API document.")


def _is_open(scope: Scope) -> bool:
    """The Open Inference Protocol's clients read `error`."""
    return scope["path"] == "/v2" or scope["path"].startswith("/v2/")
