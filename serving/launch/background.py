"""`--start` and `--stop`: one server for each user, as in TorchServe."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs
import psutil

from ..errors import ServingError
from ..logs import LOG


def _pid_file() -> Path:
    return platformdirs.user_state_path("torchkiln", ensure_exists=True) / "serve.pid"


def _lock() -> filelock.FileLock:
    """The server holds it for as long as it lives, so a process number that was left behind is never believed."""
    return filelock.FileLock(_pid_file().with_suffix(".lock"), timeout=0)


@contextlib.contextmanager
def registered() -> Iterator[None]:
    lock = _lock()
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ServingError("A server is already running. `torchkiln serve --stop` stops it.") from None
    try:
        _pid_file().write_text(str(os.getpid()))
        yield
    finally:
        _pid_file().unlink(missing_ok=True)
        lock.release()


def stop() -> bool:
    """Waits until it has drained. False if none was running."""
    try:
        with _lock():
            return False
    except filelock.Timeout:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
            psutil.Process(int(_pid_file().read_text())).terminate()
        with _lock().acquire(timeout=-1):
            return True


def detach() -> Callable[[], None]:
    """Returns in a new process, whose output goes to LOG. The old one exits once the new one calls what it is given."""
    try:
        LOG.parent.mkdir(exist_ok=True)
        # Handlers print what they like, requests included.
        log = open(LOG, "a", opener=lambda path, flags: os.open(path, flags, 0o600))  # noqa: SIM115
    except OSError as error:
        raise ServingError(
            f"{LOG} cannot be written: {error.strerror}. Start elsewhere, or add --foreground."
        ) from None
    begin, (read_end, write_end) = log.tell(), os.pipe()
    if os.fork():
        os.close(write_end)
        is_ready = os.read(read_end, 1)
        with LOG.open(errors="replace") as output:
            output.seek(begin)
            print(output.read().rstrip(), file=sys.stdout if is_ready else sys.stderr)
        if is_ready:
            print(f"\nIt runs in the background and writes to {LOG}. `torchkiln serve --stop` stops it.")
        sys.exit(0 if is_ready else 1)
    os.setsid()
    os.close(read_end)
    for source, target in (os.open(os.devnull, os.O_RDONLY), 0), (log.fileno(), 1), (log.fileno(), 2):
        os.dup2(source, target)

    def report_ready() -> None:
        with contextlib.suppress(BrokenPipeError):  # The user has stopped waiting.
            os.write(write_end, b"1")

    return report_ready
