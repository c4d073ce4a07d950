"""Races the example's sweep against Optuna with a plain DataLoader, in eager PyTorch and under Inductor."""

import argparse
import contextlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from examples import tune_to_serve as example

from .. import fashion_mnist
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from .contestants import SWEEPS, Finish, slow_storage_delay, sweep

Sweeps = Mapping[str, Sequence[Finish]]  # Of one seed, by contestant.
_PEERS = [name for name in SWEEPS if name != "kiln"]
_MARGINS = {"the target": 0, "a point below": 0.01, "two below": 0.02}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep.race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=("slow", "fast"), default=("slow", "fast"), help="this storage")
    parser.add_argument("--seeds", type=int, default=3, help="sweeps of each contestant (default: %(default)s)")
    parser.add_argument("--trials", type=int, default=example.TRIALS, help="in a sweep (default: %(default)s)")
    parser.add_argument("--peers", nargs="+", choices=_PEERS, default=_PEERS)
    fashion_mnist.add_option(parser)
    options = parser.parse_args(arguments)
    if min(options.seeds, options.trials) < 1:
        parser.error("--seeds and --trials must be at least 1")

    print(describe_machine())
    for storage in options.only:
        seeds = []
        for seed in range(options.seeds):
            delay = slow_storage_delay() if storage == "slow" else 0
            settings = options.fashion_mnist.absolute(), example.IMAGES, delay, options.trials, seed
            ours = _from_cold("kiln", *settings, math.inf)
            # A peer's trials after it has matched our best would change no time to the target.
            seeds.append({"kiln": ours} | {name: _from_cold(name, *settings, _best(ours)) for name in options.peers})
            for name, finishes in seeds[-1].items():
                trials = ", ".join(f"{accuracy:.2%} at {seconds:.1f} s" for seconds, accuracy in finishes)
                print(f"seed {seed}, delay {delay * 1000:.0f} ms, {name}: {trials}", file=sys.stderr)
        print(f"\n{storage} storage, {options.seeds} seeds\n")
        print_markdown(summary(seeds))


def summary(seeds: Sequence[Sweeps]) -> Rows:
    """Means over the seeds, and geometric means of their ratios."""
    yield ["", "ran s", "best %", *(each for goal in _MARGINS for each in (f"to {goal} s", "over kiln's"))]
    for name in seeds[0]:
        row: list[str | float] = [name, statistics.mean(each[name][-1].seconds for each in seeds)]
        row.append(100 * statistics.mean(_best(each[name]) for each in seeds))
        for margin in _MARGINS.values():
            times = [seconds_to_target(each, margin) for each in seeds]
            row.append(statistics.mean(each[name] for each in times))
            row.append(statistics.geometric_mean(each[name] / each["kiln"] for each in times))
        yield row


def seconds_to_target(sweeps: Sweeps, margin: float) -> dict[str, float]:
    """The target is the highest accuracy that every sweep reaches, less the margin."""
    target = min(map(_best, sweeps.values())) - margin
    return {name: next(each.seconds for each in own if each.accuracy >= target) for name, own in sweeps.items()}


def _best(finishes: Sequence[Finish]) -> float:
    return max(each.accuracy for each in finishes)


def _from_cold(*settings: Any) -> list[Finish]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_an_empty_folder, *settings).result()


def _in_an_empty_folder(*settings: Any) -> list[Finish]:
    multiprocessing.set_start_method("fork", force=True)  # For the loader's worker, as in a script of its own.
    with tempfile.TemporaryDirectory(prefix="kiln-sweep-") as folder, contextlib.chdir(folder):
        os.environ.update({name: str(Path(folder, name)) for name in ("KILN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")})
        return sweep(*settings)


if __name__ == "__main__":
    main()
