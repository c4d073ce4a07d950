"""Races the tuner's policies against Optuna's GPSampler on one thread, and prints a Markdown table for each race."""

import argparse
from collections.abc import Sequence

import torch
from threadpoolctl import threadpool_limits

from torchkiln.tuning.policies import POLICIES

from .. import fashion_mnist
from ..tables import print_markdown
from . import cost, curves, search
from .tuners import OPTUNA, SAMPLER

RACES = {
    "bbob": search.race_bbob,
    "other-bbob": search.race_other_bbob,
    "hpolib": search.race_hpolib,
    "speed": cost.race_speed,
    "growth": cost.race_growth,
    "sqlite": cost.race_sqlite,
    "transfer": search.race_transfer,
    "nan": search.race_nan,
}


def main(arguments: Sequence[str] | None = None) -> None:
    names = [*RACES, "stopping"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuning.race", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these races")
    tuners = [*(name for name in POLICIES if name != "grid"), SAMPLER, OPTUNA]
    parser.add_argument("--tuners", nargs="+", choices=tuners, default=["gp", SAMPLER, OPTUNA, "random"])
    parser.add_argument("--seeds", type=int, default=10, help="paired runs of each problem (default: %(default)s)")
    fashion_mnist.add_option(parser)
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if "stopping" in options.only and not options.fashion_mnist.is_dir():
        parser.error(f"the stopping race needs Fashion-MNIST, and there is no folder {options.fashion_mnist}")

    torch.set_num_threads(1)
    for name in options.only:
        print(f"\n{name}, {options.seeds} seeds\n")
        with threadpool_limits(1):
            if name == "stopping":
                print_markdown(
                    curves.race_stopping(curves.record_runs(options.fashion_mnist), options.tuners, options.seeds)
                )
            else:
                print_markdown(RACES[name](options.tuners, options.seeds))


if __name__ == "__main__":
    main()
