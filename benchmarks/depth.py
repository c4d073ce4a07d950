"""How compile time grows with depth: transformers of 2 and 20 layers, in inference and in training."""

import os
import tempfile
import time

import torch
from torch import nn

DEPTHS = 2, 20


def first_call_seconds(depth: int, training: bool) -> float:
    """From an empty kernel cache."""
    model = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(depth)))
    torch.compiler.reset()
    with tempfile.TemporaryDirectory() as cache, torch.set_grad_enabled(training):
        os.environ["KILN_CACHE_DIR"] = cache
        started = time.perf_counter()
        result = torch.compile(model.train(training), backend="kiln")(torch.randn(2, 16, 64))
        if training:
            result.sum().backward()
        return time.perf_counter() - started


if __name__ == "__main__":
    first_call_seconds(1, training=True)  # Imports would flatter the ratio.
    for role in "inference", "training":
        shallow, deep = (first_call_seconds(depth, role == "training") for depth in DEPTHS)
        print(
            f"{role}: {shallow:.1f} s for {DEPTHS[0]} layers, {deep:.1f} s for {DEPTHS[1]}, {deep / shallow:.1f} times"
        )
