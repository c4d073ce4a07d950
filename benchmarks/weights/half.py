"""Races the inference workloads in bfloat16 and float16 against our float32, and against Inductor in the same type."""

import argparse
import copy
import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from .. import workloads
from ..contestants import prepare
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns

HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_MAX_ERROR = 0.1  # It catches a broken kernel. The table compares the error with eager's.


def heat(name: str, inductor: bool, rounds: int, untrained: bool) -> list[float]:
    """For each type: the speed over the better peer, the same when frozen, and the worse error over eager's."""
    torch.compiler.reset()
    model, args = workloads.build(name, untrained)
    expected, steps, errors = model(*args), dict[Any, Any](), {}
    for kind, dtype in {"float32": torch.float32, **HALVES}.items():
        cast, given = copy.deepcopy(model).to(dtype), [x.to(dtype) if x.is_floating_point() else x for x in args]
        for freeze in False, True:
            steps[kind, freeze] = functools.partial(prepare(cast, "kiln", options={"freeze": freeze}), *given)
        if kind in HALVES:
            ours = max(relative_error(steps[kind, freeze](), expected) for freeze in (False, True))
            errors[kind] = ours / relative_error(cast(*given), expected)
            if not ours <= _MAX_ERROR:
                raise RuntimeError(f"{name} in {kind} is wrong: its relative error is {ours:.2f}.")
            if inductor:
                steps[kind, "inductor"] = functools.partial(prepare(cast, "inductor"), *given)
    for step in steps.values():
        step()
    row = []
    for kind in HALVES:
        for freeze in False, True:
            peers = [("float32", freeze), *[(kind, "inductor")] * (inductor and not freeze)]
            times = take_turns({who: steps[who] for who in ((kind, freeze), *peers)}, rounds)  # type: ignore[misc]
            ours_seconds, *others = times.values()
            row.append(min(paired_speedup(each, ours_seconds) for each in others))
        row.append(errors[kind])
    return row


def race(names: Sequence[str], inductor: bool, rounds: int, untrained: bool = False) -> Rows:
    yield ["workload", *(each for kind in HALVES for each in (kind, "frozen", "error"))]
    rows = []
    for name in names:
        rows.append(heat(name, inductor, rounds, untrained))
        yield [name, *(f"{each:.2f}x" for each in rows[-1])]
    yield ["geometric mean", *(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows))]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights.half", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=workloads.INFERENCE, default=list(workloads.INFERENCE))
    parser.add_argument("--rounds", type=int, default=20, help="paired ratios a workload (default: %(default)s)")
    parser.add_argument("--no-inductor", action="store_true", help="it is slow on a CPU without 16-bit instructions")
    parser.add_argument("--untrained", action="store_true", help="random weights, so that nothing is downloaded")
    options = parser.parse_args(arguments)
    print_markdown(race(options.only, not options.no_inductor, options.rounds, options.untrained))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
