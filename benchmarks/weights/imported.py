"""A language model's feed-forward block that torchao has quantized, under plain `torch.compile`, beside Inductor."""

import functools
import statistics

import torch
from torch import nn
from torchao import quantization

from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ..contestants import prepare
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup, take_turns

_WIDTH, _HIDDEN, _ROWS, _ROUNDS, _MAX_ERROR = 2048, 8192, (1, 4, 32), 18, 0.02
_CONFIGS = {
    "int8 weights": quantization.Int8WeightOnlyConfig(),
    "int8 weights and activations": quantization.Int8DynamicActivationInt8WeightConfig(),
    "int4 weights": quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(32)),  # type: ignore[attr-defined]
}


def heat(model: nn.Module, x: torch.Tensor) -> list[float | str]:
    torch.compiler.reset()
    compiled = {
        "inductor": prepare(model, "inductor"),
        "live": prepare(model, "kiln"),
        "frozen": prepare(model, "kiln", options={"freeze": True}),
    }
    for name, each in compiled.items():
        if not (error := relative_error(each(x), model(x))) <= _MAX_ERROR:
            raise RuntimeError(f"The result of {name} is wrong: its relative error is {error:.2f}.")
    times = take_turns({name: functools.partial(each, x) for name, each in compiled.items()}, _ROUNDS)
    speedup = paired_speedup(times["inductor"], times["live"])
    return [*(statistics.median(each) * 1e3 for each in times.values()), f"{speedup:.2f}x"]


def rows() -> Rows:
    yield ["scheme", "rows", "inductor ms", "kiln ms", "frozen ms", "kiln over inductor"]
    for name, config in _CONFIGS.items():
        model = nn.Sequential(nn.Linear(_WIDTH, _HIDDEN), nn.SiLU(), nn.Linear(_HIDDEN, _WIDTH)).bfloat16().eval()
        quantization.quantize_(model, config)
        for count in _ROWS:
            yield [name, count, *heat(model, torch.randn(count, _WIDTH).bfloat16())]


if __name__ == "__main__":
    with torch.no_grad():
        print_markdown(rows())
    print(f"\n{describe_machine()}")
