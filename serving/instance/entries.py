"""What a call of a handler goes through: its own routes, and an event loop if it is `async`."""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import threading
from collections.abc import Callable
from typing import Any

from ..errors import MethodNotAllowed, ResourceNotFound
from ..handlers.context import ClientLeft, Context
from ..transport.wire import URL_METHOD, URL_PATH

Entry = Callable[[Any, Context], Any]


def blocking(function: Entry) -> Entry:
    """A coroutine is cancelled when its client leaves."""
    if not inspect.iscoroutinefunction(function):
        return function

    loop = _event_loop()

    def call(given: Any, context: Context) -> Any:
        future = asyncio.run_coroutine_threadsafe(function(given, context), loop)
        context.on_abandoned(future.cancel)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise ClientLeft("The handler's coroutine was cancelled.") from None

    return call


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def run() -> None:
        try:
            loop.run_forever()
        finally:  # A handler's SystemExit ends the loop, and must end the process as it would on the main thread.
            os._exit(1)

    threading.Thread(target=run, name="kiln-event-loop", daemon=True).start()
    return loop


def routes_of(owner: Any) -> dict[str, dict[str, Entry]]:
    """By path and method, what `route` has marked in a handler's class or module."""
    routes: dict[str, dict[str, Entry]] = {}
    for name, member in inspect.getmembers_static(owner, inspect.isfunction):
        for path, method in getattr(member, "kiln_routes", ()):
            if method in routes.setdefault(path, {}):
                raise ValueError(f"Two functions answer {method} {path}. One of them is {name}.")
            routes[path][method] = blocking(getattr(owner, name))
    return routes


def with_routes(handle: Entry, routes: dict[str, dict[str, Entry]]) -> Entry:
    """A request with a path comes alone."""

    def call(rows: list[Any], context: Context) -> Any:
        if not (path := context.get_request_header(0, URL_PATH)):
            return handle(rows, context)
        if path not in routes:
            raise ResourceNotFound(f"{context.model_name} has no such route. It has {', '.join(routes)}.")
        if not (answer := routes[path].get(context.get_request_header(0, URL_METHOD))):
            raise MethodNotAllowed(f"{path} takes {', '.join(routes[path])}.")
        return [answer(rows[0], context)]

    return call if routes else handle
