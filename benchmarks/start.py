"""From `torch.compile` to the first result, each time in a new process: with empty caches, and again with full ones."""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from . import workloads
from .machine import describe_machine
from .schedule import empty_caches, run_worker
from .tables import Rows, print_markdown


def heat(workload: str, has_inductor: bool, rounds: int) -> list[float]:
    """Ours from empty caches, Inductor's over that, ours from full ones, and that over Dynamo's alone."""
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(run_worker, "first_call", empty_caches(Path(folder)), workload=workload)
        first = run(backend="kiln")["seconds"]
        rival = [run(backend="inductor")["seconds"] / first] if has_inductor else []
        pairs = [(run(backend="kiln")["seconds"], run(backend="eager")["seconds"]) for _ in range(rounds)]
    return [first, *rival, statistics.median(ours for ours, _ in pairs), statistics.median(a / b for a, b in pairs)]


def race(names: Sequence[str], has_inductor: bool, rounds: int) -> Rows:
    yield ["workload", "first, s", *["Inductor's over it"] * has_inductor, "second, s", "over Dynamo's"]
    rows = []
    for name in names:
        rows.append(heat(name, has_inductor, rounds))
        yield [name, *(f"{each:.2f}" for each in rows[-1])]
    yield ["geometric mean", *(f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.start", description=__doc__)
    default = [*workloads.INFERENCE, *workloads.DEEP]
    parser.add_argument("--only", nargs="+", choices=[*default, *workloads.TRAINING], default=default)
    parser.add_argument("--rounds", type=int, default=3, help="pairs of later processes (default: %(default)s)")
    parser.add_argument("--no-inductor", action="store_true")
    options = parser.parse_args(arguments)
    print_markdown(race(options.only, not options.no_inductor, options.rounds))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
