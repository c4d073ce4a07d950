"""Routes of a handler's own."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ..transport.wire import ROUTE_METHODS

_Function = TypeVar("_Function", bound=Callable[..., Any])


def route(path: str, methods: str | Iterable[str] = ("GET", "POST")) -> Callable[[_Function], _Function]:
    """Makes a handler's method or function `(row, context) -> result` the answer to `/routes/{model}/{path}`."""
    if not (isinstance(path, str) and re.fullmatch(r"/?[\w.~-]+(/[\w.~-]+)*/?", path, re.ASCII)):
        raise ValueError(f'route takes a path of letters, digits and _ . ~ - /, as in @route("labels"), not {path!r}.')
    wanted = [each.upper() for each in ([methods] if isinstance(methods, str) else methods)]
    if not wanted or set(wanted) - set(ROUTE_METHODS):
        raise ValueError(f"A route's methods are among {', '.join(ROUTE_METHODS)}, not {methods!r}.")

    def mark(function: _Function) -> _Function:
        vars(function).setdefault("kiln_routes", []).extend((path.strip("/"), each) for each in wanted)
        return function

    return mark
