"""Races kiln against Inductor on linear algebra, or runs the largest PNMF of Elgamal et al. 2017 (Linux)."""

import argparse
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torchkiln.torch_ext import sparse

from ..accuracy import TOLERANCE, relative_error
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns
from .workloads import ALGEBRA, pnmf, pnmf_by_hand


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.algebra.race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ALGEBRA, default=list(ALGEBRA), help="these workloads")
    parser.add_argument("--rounds", type=int, default=20, help="paired ratios a workload (default: %(default)s)")
    parser.add_argument("--pnmf", nargs="+", type=int, metavar="SIZE", help="instead, 20 iterations at these sizes")
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")
    with torch.no_grad():
        print_markdown(factorize(options.pnmf) if options.pnmf else race(options.only, options.rounds))


def race(names: Sequence[str], rounds: int) -> Rows:
    """Inductor cannot take a sparse matrix, and gets the dense one. Errors are against eager in float64."""
    yield ["workload", "peer", "peer ms", "kiln ms", "speed-up", "kiln's error", "peer's error"]
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        function, args = ALGEBRA[name]()
        dense = [each.to_dense() for each in args]
        expected = _results(function(*(each.double() for each in dense)))
        own = [sparse(each) if each.is_sparse_csr else each for each in args]
        steps = {
            "kiln": functools.partial(torch.compile(function, backend="kiln"), *own),
            "Inductor": functools.partial(torch.compile(function), *dense),
        }
        if args[0].is_sparse_csr:
            steps["torch.sparse"] = functools.partial(pnmf_by_hand(args[0]), *args[1:])
        errors = {
            who: max(relative_error(a.double(), b) for a, b in zip(_results(step()), expected, strict=True))
            for who, step in steps.items()
        }
        if errors["kiln"] > TOLERANCE:
            raise RuntimeError(f"{name} is wrong: its relative error is {errors['kiln']:.1e}.")
        for peer in list(steps)[1:]:
            theirs, ours = take_turns({peer: steps[peer], "kiln": steps["kiln"]}, rounds).values()
            times = (statistics.median(each) * 1e3 for each in (theirs, ours))
            yield [name, peer, *times, paired_speedup(theirs, ours), f"{errors['kiln']:.0e}", f"{errors[peer]:.0e}"]


def factorize(sizes: Sequence[int], iterations: int = 20) -> Rows:
    yield ["size", "entries", "sparse() s", "iterations s", "ns an entry and iteration", "peak GiB more"]
    for size in sizes:
        torch.manual_seed(0)
        torch.compiler.reset()
        function, (counts, w, h) = pnmf(size)
        Path("/proc/self/clear_refs").write_text("5")  # The high-water mark.
        resident, started = _kibibytes("VmRSS"), time.perf_counter()
        x, step = sparse(counts), torch.compile(function, backend="kiln")
        marks, losses = [started, time.perf_counter()], []
        step(x, w, h)  # It compiles.
        marks.append(time.perf_counter())
        for _ in range(iterations):
            w, h, loss = step(x, w, h)
            losses.append(loss.item())
        marks.append(time.perf_counter())
        if not losses[-1] < losses[0]:
            raise RuntimeError(f"The objective did not fall: {losses}")
        converting, _, iterating = (later - earlier for earlier, later in itertools.pairwise(marks))
        entries, peak = len(counts.values()), (_kibibytes("VmHWM") - resident) / 2**20
        yield [
            f"{size:,}",
            f"{entries:,}",
            converting,
            iterating,
            iterating / iterations / entries * 1e9,
            peak,
        ]
        del x, counts


def _results(given: Any) -> Sequence[torch.Tensor]:
    return given if isinstance(given, tuple) else [given]


def _kibibytes(field: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0])


if __name__ == "__main__":
    main()
