"""Compiles many workloads at once, to save time, and then times them one by one on an idle machine."""

import contextlib
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait

from torchkiln.torch_ext.system import usable_cores

from ..accuracy import TOLERANCE
from ..tables import Rows
from ..timing import paired_speedup
from . import heat
from .workloads import BOUND_BY_MEMORY, ENGINE, HALVES, MODELS

_HALF_TOLERANCE = 0.05  # From eager's result, which is rounded too.


def race(names: Sequence[str], place: str, rounds: int, until_idle: Callable[[], object], failures: list[str]) -> Rows:
    """`until_idle` returns once other work on the machine has ended."""
    columns = (f"{what}, {mode}" for mode in heat.MODES for what in ("Inductor ms", "kiln ms", "speed-up"))
    yield ["workload", "eager ms", *columns, "kiln's error"]
    speedups: dict[str, list[list[float]]] = defaultdict(list)
    for first in range(0, len(names), at_once := usable_cores()):
        with contextlib.ExitStack() as stack:
            spawn = multiprocessing.get_context("spawn")
            workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names[first:][:at_once]}
            prepared = {name: worker.submit(heat.prepare, name, place) for name, worker in workers.items()}
            wait(prepared.values())
            until_idle()
            for name, worker in workers.items():
                if crash := prepared[name].exception():
                    failures.append(f"{name} crashed: {crash.__cause__ or crash}")
                    continue
                error = max(prepared[name].result()[f"kiln {mode}"] for mode in heat.MODES)
                if not error <= (_HALF_TOLERANCE if name in HALVES else TOLERANCE):
                    failures.append(f"{name} is wrong: its relative error is {error:.1e}")
                    continue
                timed = worker.submit(heat.time_steps, rounds)
                if crash := timed.exception():
                    failures.append(f"{name} crashed while it was timed: {crash.__cause__ or crash}")
                    continue
                times = timed.result()
                cells = [_compared(times[f"inductor {mode}"], times[f"kiln {mode}"]) for mode in heat.MODES]
                if name not in (*BOUND_BY_MEMORY, ENGINE):
                    speedups["models" if name in (*MODELS, *HALVES) else "rewritable algebra"].append(
                        [c[-1] for c in cells]
                    )
                yield [name, statistics.median(times["eager"]) * 1e3, *cells[0], *cells[1], f"{error:.0e}"]
    for group, rows in speedups.items():
        means = map(statistics.geometric_mean, zip(*rows))
        yield [f"{group}, geometric mean", "", *(cell for mean in means for cell in ("", "", mean)), ""]


def _compared(theirs: Sequence[float], ours: Sequence[float]) -> list[float]:
    return [statistics.median(theirs) * 1e3, statistics.median(ours) * 1e3, paired_speedup(theirs, ours)]
