"""A line of JSON for each request, on the standard output."""

import collections
import logging
import os
import select
import threading
import time
from datetime import UTC, datetime
from typing import Literal
from urllib.parse import quote_from_bytes, unquote

import msgspec

from ..config.key_lists import MIN_LENGTH
from .tokens import Tokens

log = logging.getLogger("torchkiln.serve")

End = Literal["complete", "client left", "broken off"]

MAX_WAITING_LINES = 50_000
_MAX_PATH = 1000  # Characters. With that, a line fits one atomic write to a pipe.
_PLAIN = "/%:@!$&'()*+,;="  # Besides letters and digits, what a URL's path may hold.
_FLUSH_SECONDS, _CLOSE_SECONDS = 0.05, 2


class AccessLog:
    """A thread does the writing, so that a slow disk or a pipe that nobody reads holds up no request."""

    def __init__(self, descriptor: int, tokens: Tokens | None) -> None:
        self._descriptor, self._tokens = descriptor, tokens
        self._lines = collections.deque[bytes]()
        self._is_losing = False
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="access log", daemon=True)
        self._writer.start()

    def record(
        self, client: str, method: str, path: bytes, status: int | str, size: int, began: float, name: str, end: End
    ) -> None:
        """`path` has no query, `began` is by `time.monotonic`, and `name` is the request's id."""
        if len(self._lines) >= MAX_WAITING_LINES:
            return self._lose("its reader does not keep up")
        parts = quote_from_bytes(path[: 2 * _MAX_PATH], _PLAIN).split("/")
        line = {
            "time": datetime.now(UTC),
            "client": client,
            "method": method,
            "path": "/".join(map(self._unless_key, parts))[:_MAX_PATH],
            "status": status,
            "bytes": size,
            "ms": round(1000 * (time.monotonic() - began), 2),
            "id": self._unless_key(name),
            "end": end,
        }
        self._lines.append(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        self._closing.set()
        self._writer.join(_CLOSE_SECONDS)

    def _unless_key(self, text: str) -> str:
        return "[key]" if len(text) >= MIN_LENGTH and self._tokens and self._tokens.is_key(unquote(text)) else text

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_FLUSH_SECONDS)
            try:
                while self._lines:
                    self._write(self._next_lines())
                    self._is_losing &= bool(self._lines)
            except OSError as error:
                self._lines.clear()
                self._lose(f"it cannot be written ({error.strerror})")

    def _next_lines(self) -> bytes:
        """Handlers print to the same place. Up to PIPE_BUF, their words cannot land inside a line."""
        text = self._lines.popleft()
        while self._lines and len(text) + len(self._lines[0]) <= select.PIPE_BUF:
            text += self._lines.popleft()
        return text

    def _write(self, text: bytes) -> None:
        while text:
            select.select([], [self._descriptor], [])  # Whoever shares the output may have made it non-blocking.
            text = text[os.write(self._descriptor, text) :]

    def _lose(self, cause: str) -> None:
        if not self._is_losing:
            self._is_losing = True
            # The standard error may be the same full pipe, on which the event loop must not wait.
            threading.Thread(target=log.error, args=["The access log loses lines: %s.", cause], daemon=True).start()
