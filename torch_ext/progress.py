"""One line on a terminal that says what a long compile is doing."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

_QUIET_SECONDS, _REDRAW_SECONDS = 2, 0.25
_SAME_WAIT_SECONDS = 5  # Graphs that follow each other so closely are one wait to the user. Dynamo works in between.
_CLEAR = "\r\033[K"


class _Line(threading.Thread):
    wait_began = wait_ended = -float("inf")

    def __init__(self, stage: str) -> None:
        super().__init__(name="kiln-progress", daemon=True)
        self.stage: str | None = stage
        self.done = threading.Event()
        if time.monotonic() - _Line.wait_ended > _SAME_WAIT_SECONDS:
            _Line.wait_began = time.monotonic()

    def run(self) -> None:
        drawn = ""
        while not self.done.wait(_REDRAW_SECONDS):
            seconds, stage = time.monotonic() - _Line.wait_began, self.stage
            text = f"torchkiln: compiling, {seconds:.0f} s: {stage}" if stage and seconds > _QUIET_SECONDS else ""
            if text != drawn:
                print(_CLEAR + (drawn := text), end="", file=sys.stderr, flush=True)
        print(_CLEAR * bool(drawn), end="", file=sys.stderr, flush=True)
        _Line.wait_ended = time.monotonic()


_current: ContextVar[_Line | None] = ContextVar("progress", default=None)


@contextlib.contextmanager
def showing(stage: str) -> Iterator[None]:
    if _current.get() or not (sys.stderr and sys.stderr.isatty()):
        report(stage)
        yield
        return
    token = _current.set(line := _Line(stage))
    line.start()
    try:
        yield
    finally:
        _current.reset(token)
        line.done.set()
        line.join()


def report(stage: str) -> None:
    if (line := _current.get()) and line.stage:
        line.stage = stage


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """For a stage that draws its own."""
    if line := _current.get():
        stage, line.stage = line.stage, None
    try:
        yield
    finally:
        if line:
            line.stage = stage
