"""Several workers on one machine. They start from a pickle and import no script, so a notebook can start them too."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import cloudpickle

from ..storage.store import MOST_ATTEMPTS
from ..study import POLL_SECONDS

_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
GRACE_SECONDS = 10
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main(*sys.argv[1:3])"


class WorkerError(RuntimeError):
    pass


class DeathToll:
    """Dead workers are replaced for as long as trials go on ending."""

    def __init__(self, workers: int, count_ended: Callable[[], int]) -> None:
        self._most, self._count_ended = 2 * MOST_ATTEMPTS * workers, count_ended
        self._deaths, self._ended = 0, count_ended()

    def add(self, how: str) -> None:
        ended = self._count_ended()
        self._deaths, self._ended = 1 if ended > self._ended else self._deaths + 1, ended
        if self._deaths > self._most:
            raise WorkerError(f"Workers keep dying, the last {how}.")


def unpickle_and_call(work: bytes) -> None:
    pickle.loads(work)()


def pickled(work: Callable[[], None]) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"Workers get a pickle of the function, the globals that it uses, `fixed` and the policy, but: {error}. "
            "Make that object inside the function."
        ) from error


def shares(workers: int) -> list[dict[str, str]]:
    """Each worker's part of the cores and the GPUs, as environment variables."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    gpus, result = _gpus(), []
    for worker in range(workers):
        threads = max(cores // workers + (worker < cores % workers), 1)
        own = gpus[worker::workers] if len(gpus) >= workers else gpus[worker % len(gpus) :][:1] if gpus else []
        result.append(
            dict.fromkeys(_THREAD_SETTINGS, str(threads)) | ({"CUDA_VISIBLE_DEVICES": ",".join(own)} if own else {})
        )
    return result


def _gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [device.strip() for device in visible.split(",") if device.strip()]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []


def run_in_processes(work: Callable[[], None], workers: int, count_ended: Callable[[], int]) -> None:
    """Returns when every worker has. One that is killed is replaced."""
    with tempfile.TemporaryDirectory(prefix="kiln-workers-") as folder:
        Path(folder, "work").write_bytes(pickled(work))
        environments = shares(workers)

        def start(place: int) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-c", _PROGRAM, folder, str(os.getpid()), *sys.path]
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
                        if (trouble := Path(folder, f"{process.pid}.error")).exists():
                            raise WorkerError(f"A worker could not go on:\n\n{trouble.read_text('utf-8')}")
                        toll.add(f"with status {process.returncode}")
                        running[place] = start(place)
        finally:
            _interrupt(list(running.values()))


def _interrupt(processes: list[subprocess.Popen[bytes]]) -> None:
    """Gives each time to hand its trial back."""
    end = time.monotonic() + GRACE_SECONDS
    while time.monotonic() < end and any(process.poll() is None for process in processes):
        for process in processes:
            process.terminate()  # Again and again: a signal that another thread catches does not wake the main one.
        time.sleep(POLL_SECONDS)
    for process in processes:
        process.kill()
        process.wait()


def main(folder: str, parent: str) -> None:
    main_thread = threading.get_ident()

    def leave(*_: object) -> None:
        for number in signal.SIGINT, signal.SIGTERM:  # Ctrl-C arrives from the terminal, and again from the parent.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    def leave_with_parent() -> None:
        while os.getppid() == int(parent):
            time.sleep(1)
        signal.pthread_kill(main_thread, signal.SIGTERM)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, leave)
    threading.Thread(target=leave_with_parent, daemon=True).start()
    try:
        unpickle_and_call(Path(folder, "work").read_bytes())
    except KeyboardInterrupt:
        sys.exit(130)
    except (Exception, SystemExit):  # The parent raises it. After sys.exit(0) it would take the work for done.
        Path(folder, f"{os.getpid()}.error").write_text(traceback.format_exc(), "utf-8")
        sys.exit(1)
