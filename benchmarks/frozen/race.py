"""Races loaded and frozen programs against their peers. Each workload has a process, in which all take turns."""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from .. import workloads
from ..accuracy import TOLERANCE, relative_error
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns_apart
from .narrowing import AVX2_SETTINGS, hide_avx512
from .peak import flops_of, peak_flops
from .peers import CONTESTANTS, OURS


class Heat(NamedTuple):
    times: dict[str, list[float]]
    error: float  # The largest of ours.
    flops: int


def run_heat(name: str, contestants: Sequence[str], rounds: int, keep: Path | None) -> Heat:
    if AVX2_SETTINGS.items() <= os.environ.items():
        hide_avx512()
    torch.set_grad_enabled(False)
    model, args = workloads.build(name)
    expected, steps, errors = model(*args), {}, {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        (folder := (keep or Path(scratch)) / name).mkdir(parents=True, exist_ok=True)
        for who in contestants:
            try:
                steps[who] = CONTESTANTS[who](model, args, folder)
                result = steps[who]()
            except Exception as error:
                if who in OURS:
                    raise
                print(f"{who} cannot run {name}: {error}")
                steps.pop(who, None)
                continue
            errors[who] = relative_error(result if torch.is_tensor(result) else torch.tensor(result[0]), expected)
    if (worst := max(errors[who] for who in OURS if who in errors)) > TOLERANCE:
        raise RuntimeError(f"{name} is wrong: its relative error is {worst:.1e}.")
    times = take_turns_apart(steps, rounds)
    return Heat(times, worst, flops_of(model, args))


def race(names: Sequence[str], contestants: Sequence[str], rounds: int, keep: Path | None, peak: float) -> Rows:
    pairs = [("loaded", None), ("compiled", "inductor"), ("tuned", "loaded")]
    pairs = [(ours, other) for ours, other in pairs if {ours, other or ours} <= set(contestants)]
    ratios = [f"{ours} over {other or 'the best peer'}" for ours, other in pairs]
    yield ["workload", *(f"{who} ms" for who in contestants), *ratios, "share of peak", "error"]
    rows = []
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            times, error, flops = worker.submit(run_heat, name, contestants, rounds, keep).result()
        share = flops / statistics.median(times["loaded"]) / peak
        peers = [who for who in times if who not in OURS]
        rows.append(
            [min(paired_speedup(times[x], times[ours]) for x in ([other] if other else peers)) for ours, other in pairs]
        )
        medians = (statistics.median(times[who]) * 1e3 if who in times else "fails" for who in contestants)
        yield [name, *medians, *(f"{each:.2f}x" for each in rows[-1]), f"{share:.0%}", f"{error:.0e}"]
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows))
    yield ["geometric mean", *[""] * len(contestants), *means, "", ""]


def main(arguments: Sequence[str] | None = None) -> None:
    usual = [who for who in CONTESTANTS if who != "zentorch" or importlib.util.find_spec(who)]
    every = [*workloads.INFERENCE, *workloads.OTHERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frozen.race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=every, default=list(workloads.INFERENCE), metavar="WORKLOAD")
    parser.add_argument("--against", nargs="+", choices=list(CONTESTANTS)[1:], default=usual[1:], help="beside loaded")
    parser.add_argument("--rounds", type=int, default=20, help="paired ratios a workload (default: %(default)s)")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--avx2", action="store_true", help="hold every contestant to AVX2")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the ONNX files there, for later runs")
    options = parser.parse_args(arguments)
    if set(options.against) <= set(OURS):
        parser.error("--against needs a peer")
    os.environ.update(AVX2_SETTINGS if options.avx2 else {}, OMP_NUM_THREADS=str(options.threads))
    torch.set_num_threads(options.threads)
    peak = peak_flops()
    print_markdown(race(options.only, ["loaded", *options.against], options.rounds, options.keep, peak))
    print(f"\nPeak {peak / 1e9:.0f} GFLOP/s.", describe_machine())


if __name__ == "__main__":
    main()
