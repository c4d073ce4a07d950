"""How the first call grows with depth, stage by stage: Llamas of 2 and 32 layers, each from an empty cache."""

import contextlib
import itertools
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from unittest import mock

import torch

from torchkiln.torch_ext import progress

from . import workloads
from .machine import describe_machine
from .tables import Rows, print_markdown

DEPTHS = 2, 32
STAGES = "Dynamo", "tracing", "optimizing", "lowering", "building kernels"


@contextlib.contextmanager
def timing_stages() -> Iterator[dict[str, float]]:
    """By what a terminal is shown. Lowering includes planning and emitting."""
    seconds, marks = defaultdict[str, float](float), [("Dynamo", time.perf_counter())]

    def mark(stage: str) -> None:
        marks.append((stage, time.perf_counter()))

    @contextlib.contextmanager
    def showing(stage: str) -> Iterator[None]:
        outer, _ = marks[-1]
        mark(stage)
        yield
        mark(outer)

    with mock.patch.multiple(progress, report=mark, showing=showing):
        yield seconds
    mark("")
    for (stage, start), (_, end) in itertools.pairwise(marks):
        seconds[stage] += end - start


def first_call(depth: int) -> list[float]:
    widths = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    model, args = workloads.random_text("Llama", "ForCausalLM", 1, 32, num_hidden_layers=depth, **widths)
    torch.compiler.reset()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, KILN_CACHE_DIR=cache),
        timing_stages() as seconds,
    ):
        torch.compile(model.eval(), backend="kiln")(*args)
    return [seconds[stage] for stage in STAGES]


def table() -> Rows:
    yield ["layers", *(f"{stage}, s" for stage in STAGES)]
    for depth in DEPTHS:
        yield [str(depth), *(f"{each:.2f}" for each in first_call(depth))]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    first_call(1)  # Imports would flatter the ratio.
    print_markdown(table())
    print(f"\n{describe_machine()}")
