"""Races the architectures of zoo.py against eager and Inductor, and measures how much of a call is generated code."""

import argparse
import functools
import gc
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..accuracy import TOLERANCE, relative_error
from ..contestants import prepare
from ..frozen.peak import flops_of, peak_flops
from ..machine import describe_machine
from ..operators import share_outside_aten
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns
from . import zoo


class _Floats(nn.Module):
    """Takes the arguments by position, and returns the results that are floats."""

    def __init__(self, case: zoo.Case) -> None:
        super().__init__()
        self.model, self.names = case.model, list(case.kwargs)

    def forward(self, *values: Any) -> list[Tensor]:
        first = len(values) - len(self.names)
        results = tree_leaves(self.model(*values[:first], **dict(zip(self.names, values[first:]))))
        return [each for each in results if isinstance(each, Tensor) and each.is_floating_point()]


def heat(name: str, peers: Sequence[str], rounds: int) -> tuple[list[float], list[float]]:
    """Our error, share, milliseconds and FLOP/s, and then our speed over each peer's."""
    torch.compiler.reset()
    gc.collect()
    case = zoo.build(name)
    model, args = _Floats(case), (*case.args, *case.kwargs.values())
    steps = {who: functools.partial(prepare(model, None if who == "eager" else who), *args) for who in ("kiln", *peers)}
    errors = [relative_error(*pair) for pair in zip(steps["kiln"](), model(*args), strict=True)]
    if not max(errors) <= TOLERANCE:
        raise RuntimeError(f"{name} is wrong: its relative error is {max(errors):.1e}.")
    times = take_turns(steps, rounds)
    seconds, share = statistics.median(times["kiln"]), share_outside_aten(steps["kiln"])
    flops = flops_of(model.requires_grad_(False), args)  # The counter fails on a view of a trainable weight.
    facts = [max(errors), share, seconds * 1e3, flops / seconds]
    return facts, [paired_speedup(times[peer], times["kiln"]) for peer in peers]


def race(names: Sequence[str], peers: Sequence[str], rounds: int) -> Rows:
    yield ["architecture", "error", "outside ATen", "kiln, ms", "of peak", *(f"over {peer}" for peer in peers)]
    rows, peak = [], peak_flops()
    for name in names:
        (error, share, milliseconds, flops), speedups = heat(name, peers, rounds)
        rows.append([flops / peak, *speedups])
        yield [name, f"{error:.0e}", f"{share:.1%}", milliseconds, *_ratios(rows[-1])]
    yield ["geometric mean", "", "", "", *_ratios([*map(statistics.geometric_mean, zip(*rows))])]


def _ratios(row: Sequence[float]) -> list[str]:
    return [f"{row[0]:.0%}", *(f"{each:.2f}x" for each in row[1:])]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries.architectures", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=zoo.ARCHITECTURES, default=list(zoo.ARCHITECTURES))
    parser.add_argument("--peers", nargs="*", choices=["eager", "inductor"], default=["eager", "inductor"])
    parser.add_argument("--rounds", type=int, default=6, help="paired ratios for each (default: %(default)s)")
    options = parser.parse_args(arguments)
    print_markdown(race(options.only, options.peers, options.rounds))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
