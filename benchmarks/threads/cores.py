"""The speed of frozen models on more and more cores, and beside eager and ONNX Runtime on all. Weights are random."""

import argparse
import contextlib
import functools
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import workloads
from ..accuracy import TOLERANCE, relative_error
from ..frozen.peers import CONTESTANTS, Step
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns_apart

MODELS = [*workloads.UNTRAINED, "mobilenetv3-b1"]


def _on(threads: int, step: Step) -> Step:
    def run() -> object:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return step()

    return run


def heat(name: str, counts: Sequence[int], rounds: int) -> list[float]:
    """The milliseconds on one thread, the speed-ups over that, and those over the peers on the most threads."""
    torch.set_num_threads(most := counts[-1])
    model, args = workloads.build(name, untrained=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        ours, onnx_runtime = (CONTESTANTS[who](model, args, Path(folder)) for who in ("loaded", "onnxruntime"))
    steps, expected = {str(count): _on(count, ours) for count in (1, *counts)}, model(*args)
    for count, step in steps.items():
        if not (error := relative_error(step(), expected)) <= TOLERANCE:
            raise RuntimeError(f"{name} is wrong on {count} threads: its relative error is {error:.1e}.")
    peers = {"eager": _on(most, functools.partial(model, *args)), "onnxruntime": onnx_runtime}
    times = take_turns_apart(steps | peers, rounds)
    scaling = (paired_speedup(times["1"], times[str(count)]) for count in counts)
    return [statistics.median(times["1"]) * 1e3, *scaling, *(paired_speedup(times[x], times[str(most)]) for x in peers)]


def race(names: Sequence[str], counts: Sequence[int], rounds: int) -> Rows:
    yield ["workload", "ms on 1 thread", *(f"{count} threads" for count in counts), "over eager", "over ONNX Runtime"]
    for name in names:
        milliseconds, *speedups = heat(name, counts, rounds)
        yield [name, milliseconds, *(f"{each:.2f}x" for each in speedups)]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads.cores", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--rounds", type=int, default=5, help="paired ratios for each (default: %(default)s)")
    options = parser.parse_args(arguments)
    print_markdown(race(options.only, sorted(options.threads), options.rounds))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
