"""Several workers on one machine. They start from a pickle and import no script, so a notebook can start them too."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import psutil

from ..storage.store import MAX_ATTEMPTS
from ..study import POLL_SECONDS
from .payload import pack, unpack_and_call
from .shares import shares

GRACE_SECONDS = 10
_HAS_SIGNALS = hasattr(signal, "pthread_kill")  # On Windows, `terminate` gives a worker no time to hand its trial back.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import main; main(*sys.argv[1:4])"


class WorkerError(RuntimeError):
    pass


class DeathToll:
    """Dead workers are replaced for as long as trials go on ending."""

    def __init__(self, workers: int, count_ended: Callable[[], int]) -> None:
        self._most, self._count_ended = 2 * MAX_ATTEMPTS * workers, count_ended
        self._deaths, self._ended = 0, count_ended()

    def add(self, how: str) -> None:
        ended = self._count_ended()
        self._deaths, self._ended = 1 if ended > self._ended else self._deaths + 1, ended
        if self._deaths > self._most:
            raise WorkerError(f"Workers keep dying, the last {how}.")


def run_in_processes(work: Callable[[], None], workers: int, count_ended: Callable[[], int]) -> None:
    """Returns when every worker has. One that is killed is replaced."""
    flags = ["-O"] * sys.flags.optimize + ["-X", "utf8"] * sys.flags.utf8_mode
    with tempfile.TemporaryDirectory(prefix="kiln-workers-") as folder:
        Path(folder, "work").write_bytes(pack(work, is_local=True))
        environments = shares(workers)

        def start(place: int) -> subprocess.Popen[bytes]:
            command = [sys.executable, *flags, "-c", _PROGRAM, folder, str(os.getpid()), str(place), *sys.path]
            return subprocess.Popen(command, env=os.environ | environments[place], stdin=subprocess.DEVNULL)

        running = {place: start(place) for place in range(workers)}
        toll = DeathToll(workers, count_ended)
        try:
            while running:
                time.sleep(POLL_SECONDS)
                for place, process in list(running.items()):
                    if process.poll() == 0:
                        del running[place]
                    elif process.returncode is not None:
                        if (trouble := Path(folder, f"{place}.error")).exists():
                            raise WorkerError(f"A worker could not go on:\n\n{trouble.read_text('utf-8')}")
                        toll.add(f"with status {process.returncode}")
                        running[place] = start(place)
        finally:
            Path(folder, "stop").touch()
            _interrupt(list(running.values()))


def _interrupt(processes: list[subprocess.Popen[bytes]]) -> None:
    """Gives each time to hand its trial back."""
    end = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < end and any(process.poll() is None for process in processes):
        for process in processes if _HAS_SIGNALS else ():
            process.terminate()  # Again and again: a signal that another thread catches does not wake the main one.
        time.sleep(POLL_SECONDS)
    for process in processes:
        process.kill()
        process.wait()


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def main(folder: str, parent: str, place: str) -> None:
    main_thread = threading.get_ident()

    def leave(*_: object) -> None:
        for number in signal.SIGINT, signal.SIGTERM:  # Ctrl-C arrives from the terminal, and again from the parent.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    def leave_with_parent() -> None:
        while _is_alive(int(parent)) and not Path(folder, "stop").exists():
            time.sleep(1)
        signal.pthread_kill(main_thread, signal.SIGTERM) if _HAS_SIGNALS else signal.raise_signal(signal.SIGINT)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, leave)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        unpack_and_call(Path(folder, "work").read_bytes())
    except KeyboardInterrupt:
        sys.exit(130)
    except (Exception, SystemExit):  # The parent raises it. After sys.exit(0) it would take the work for done.
        Path(folder, f"{place}.error").write_text(traceback.format_exc(), "utf-8")
        sys.exit(1)
