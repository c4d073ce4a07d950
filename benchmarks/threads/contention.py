"""The share of its speed that a frozen model keeps on two cores: beside a busy process on one, and with 8 threads."""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from .. import workloads
from ..accuracy import TOLERANCE, relative_error
from ..frozen.peers import CONTESTANTS, Step
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup

_SETTLING, _BLOCK = 0.05, 0.3  # Seconds. A block spans many of the system's time slices.
Handicap = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def busy_process(core: int) -> Iterator[Handicap]:
    """It runs only inside the context that this gives."""
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])

    @contextlib.contextmanager
    def running() -> Iterator[None]:
        process.send_signal(signal.SIGCONT)
        yield
        process.send_signal(signal.SIGSTOP)
        if process.returncode is not None:
            raise RuntimeError(f"The busy process has ended, with status {process.returncode}.")

    try:
        os.sched_setaffinity(process.pid, {core})
        time.sleep(0.2)
        process.send_signal(signal.SIGSTOP)
        yield running
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def eight_threads() -> Iterator[None]:
    torch.set_num_threads(8)
    yield
    torch.set_num_threads(2)


def seconds_a_call(step: Step, block: float) -> float:
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < block:
        step()
        calls += 1
    return elapsed / calls


def share_kept(step: Step, handicap: Handicap, rounds: int) -> float:
    times: dict[Handicap, list[float]] = {contextlib.nullcontext: [], handicap: []}
    time.sleep(0.3)  # The last contestant's threads stop spinning.
    for _ in range(rounds):
        for setting, seconds in times.items():
            with setting():
                seconds_a_call(step, _SETTLING)
                seconds.append(seconds_a_call(step, _BLOCK))
    return paired_speedup(*times.values())


def race(names: Sequence[str], peers: Sequence[str], rounds: int, busy: Handicap) -> Rows:
    yield ["workload", "kiln", *peers, "kiln on 8 threads"]
    rows = []
    for name in names:
        torch.compiler.reset()
        model, args = workloads.build(name)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            steps = [CONTESTANTS[who](model, args, Path(folder)) for who in ("loaded", *peers)]
        if not (error := relative_error(steps[0](), model(*args))) <= TOLERANCE:
            raise RuntimeError(f"{name} is wrong: its relative error is {error:.1e}.")
        rows.append([*(share_kept(step, busy, rounds) for step in steps), share_kept(steps[0], eight_threads, rounds)])
        yield [name, *(f"{each:.2f}" for each in rows[-1])]
    yield ["geometric mean", *(f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows))]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    peers = ["inductor", "onnxruntime"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads.contention", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads.INFERENCE, default=list(workloads.INFERENCE))
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--rounds", type=int, default=3, help="paired ratios for each (default: %(default)s)")
    options = parser.parse_args(arguments)
    if len(cores := os.sched_getaffinity(0)) != 2:
        parser.error("it needs exactly two cores. Start it with: taskset -c 0,1")
    torch.set_num_threads(2)
    with busy_process(max(cores)) as busy:
        print_markdown(race(options.only, options.peers, options.rounds, busy))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
