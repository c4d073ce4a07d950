"""An ESTIMATE of the speed-up on many cores, from one thread that times each part of each kernel.

It leaves out what those cores would share or gain: memory bandwidth, more cache, and taking over each other's tasks.
"""

import argparse
import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from torchkiln.torch_ext.compiler import Compilation
from torchkiln.torch_ext.driver import compile_dynamo_graph
from torchkiln.torch_ext.options import parse_options
from torchkiln.torch_ext.runtime.runner import Runner, make_runner
from torchkiln.torch_ext.toolchain import current_toolchain

from .. import workloads
from ..accuracy import TOLERANCE, relative_error
from ..machine import describe_machine
from ..tables import Rows, print_markdown

_ROUND_NANOSECONDS = 2000  # Assumed, for many threads to learn that a round has ended.
_RUNS = 5


def one_token() -> workloads.Case:
    """Two layers as wide as those of Llama 3 8B."""
    widths = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    return workloads.random_text("Llama", "Model", 1, 1, num_hidden_layers=2, **widths)


MODELS: dict[str, Callable[[], workloads.Case]] = {
    **{
        name: workloads.INFERENCE[name]
        for name in ("minilm-b1-s16", "distilbert-b1-s128", "resnet50-b1", "mobilenetv3-b1")
    },
    "llama-one-token": one_token,
}


def estimate(name: str, counts: Sequence[int]) -> list[str]:
    """For each number of threads: the share of their time that they are busy, and the speed-up."""
    toolchain = current_toolchain()
    assert toolchain is not None
    time_parts = toolchain.build(Path(__file__).with_name("parts.cpp").read_text("utf-8")).result().time_parts
    totals, queues = (ctypes.c_int64 * 3)(), 1

    def in_parts(table: bytes, slots: bytes, threads: int) -> int:
        time_parts(table, slots, queues, totals)
        return 0

    def observe(compilation: Compilation) -> Runner:
        native = compilation.native and replace(compilation.native, run=in_parts)
        return make_runner(compilation.plan, compilation.program.constants, native)

    def measure() -> tuple[Any, ...]:
        totals[:] = [0, 0, 0]
        if not (error := relative_error(compiled(*args), expected)) <= TOLERANCE:
            raise RuntimeError(f"{name} is wrong in {queues} parts: its relative error is {error:.1e}.")
        return totals[1] + totals[2] * _ROUND_NANOSECONDS * (queues > 1), totals[0] / queues / totals[1]

    torch.compiler.reset()
    model, args = MODELS[name]()
    expected, found = model.eval()(*args), []
    backend = functools.partial(compile_dynamo_graph, options=parse_options({"freeze": True}), observe=observe)
    compiled = torch.compile(model, backend=lambda module, inputs: backend(module, inputs))
    for queues in 1, *counts:  # noqa: B007  The functions above read it.
        found.append(min(measure() for _ in range(_RUNS)))
    return [f"{balance:.0%}, {found[0][0] / nanoseconds:.1f}x" for nanoseconds, balance in found[1:]]


def table(names: Sequence[str], counts: Sequence[int]) -> Rows:
    yield ["workload", *(f"{count} threads" for count in counts)]
    for name in names:
        yield [name, *estimate(name, counts)]


@torch.no_grad()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.threads.scaling", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[4, 16, 64])
    options = parser.parse_args(arguments)
    print_markdown(table(options.only, options.threads))
    print(f"\n{describe_machine()}")


if __name__ == "__main__":
    main()
