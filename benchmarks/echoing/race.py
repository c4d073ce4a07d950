"""Measures data echoing on Fashion-MNIST, training on one thread, and prints a Markdown table for each experiment."""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import fashion_mnist
from ..tables import Rows, print_markdown
from . import experiments
from .task import TARGET, Milestone, Storage

EXPERIMENTS = "fresh", "time", "cost", "memory"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.echoing.race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS, help="these experiments")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each contestant (default: %(default)s)")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw the first two experiments here")
    fashion_mnist.add_option(parser)
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    for folder in options.fashion_mnist, options.plots:
        if folder and not folder.is_dir():
            parser.error(f"there is no folder {folder}")

    torch.set_num_threads(1)
    storage = Storage(*fashion_mnist.read(options.fashion_mnist, "train"))
    test = fashion_mnist.read(options.fashion_mnist, "t10k")
    for name in options.only:
        print(f"\n{name}, {options.seeds} seeds\n")
        if name == "cost":
            print_markdown(experiments.cost_of_auto(storage, options.seeds))
        elif name == "memory":
            print_markdown(experiments.memory_over_time(storage))
        else:
            measure = "fresh_examples" if name == "fresh" else "seconds"
            run = experiments.fresh_examples_needed if name == "fresh" else experiments.time_needed
            runs = dict(run(storage, test, options.seeds))
            print_markdown(summary(runs, measure))
            if options.plots:
                plot(runs, measure, options.plots / f"echoing-{name}.png")


def summary(runs: dict[str, list[Milestone]], measure: str) -> Rows:
    """Means over the seeds. The gain is the geometric mean of the first contestant's figure over this one's."""
    yield [f"to {TARGET:.0%} accuracy", "steps", "fresh examples", "seconds", "last factor", f"gain in {measure}"]
    first = [getattr(run, measure) for run in next(iter(runs.values()))]
    for name, own in runs.items():
        steps, fresh, seconds, factor = map(statistics.mean, zip(*own))
        gain = statistics.geometric_mean(base / getattr(run, measure) for base, run in zip(first, own))
        yield [name, f"{steps:,.0f}", f"{fresh:,.0f}", seconds, factor, gain]


def plot(runs: dict[str, list[Milestone]], measure: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.9 + 0.35 * len(runs)), layout="constrained")
    axes = figure.subplots()
    for name, own in runs.items():
        values = [getattr(run, measure) for run in own]
        axes.barh(name, statistics.mean(values), color="#d9a37b")
        axes.scatter(values, [name] * len(values), s=12, color="#333333", zorder=2)
    axes.set_xlabel(f"{measure.replace('_', ' ')} to reach {TARGET:.0%} test accuracy (bars: means; dots: seeds)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
