"""A table that is also the output layer's weight is stored once, however the model spells that."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from torchkiln.torch_ext import calibrate, export, load
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ..harness import Compiled

WORDS, WIDTH = 4100, 128
IDS = torch.randint(WORDS, (4, 24), generator=torch.Generator().manual_seed(0))


class Tied(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.table, self.value, self.spelling = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 8, bias=False), spelling

    def forward(self, ids):
        return self.spelling(self, self.table(ids))


def plain(model, x):
    return F.linear(x.tanh(), model.table.weight)


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return F.linear(x.tanh(), model.table.weight)


def transposed_under_autocast(model, x):
    with torch.autocast("cpu", torch.float16):
        return x.tanh() @ model.table.weight.T


def scaled_in_float32(model, x):
    return F.linear(x.tanh().float(), model.table.weight.float()) * 0.3


def beside_another_head(model, x):
    return F.linear(x, model.table.weight).amax(-1) + model.value(x).amax(-1)


def twice_with_a_lookup_between(model, x):
    return plain(model, model.table(plain(model, x).argmax(-1)))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def exported(model, path, quantize=None):
    """Its result, and the bytes that it stores for each of the table's weights."""
    export(model, (IDS,), path / "model.kiln", options={"quantize": quantize})
    stored = sum(each.nbytes for name, each in load_file(path / "model.kiln").items() if name.startswith("weights/"))
    return load(path / "model.kiln")(IDS), stored / (WORDS * WIDTH)


@pytest.mark.parametrize(
    ("spelling", "dtype", "quantize", "size"),
    [
        (under_autocast, torch.float32, "int8", 1),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (under_autocast, torch.float32, "int4", 0.8),
                (under_autocast, torch.float32, "bfloat16", 2),
                (transposed_under_autocast, torch.float32, "int8-weights", 1),
                (scaled_in_float32, torch.bfloat16, "int8", 1),
                (beside_another_head, torch.float32, "int8", 1),
                (twice_with_a_lookup_between, torch.float32, "int4", 0.8),
            ]
        ),
    ],
)
def test_quantized(spelling, dtype, quantize, size, tmp_path):
    model = Tied(spelling).to(dtype)
    (actual, found), expected = exported(model, tmp_path, quantize), model(IDS)
    assert size < found < size + 0.15
    assert actual.dtype == expected.dtype and relative_error(actual, expected) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_calibrated_under_autocast(quantize, tmp_path):
    model = Tied(under_autocast)
    actual, size = exported(model, tmp_path, calibrate(model, [IDS], quantize=quantize))
    assert size < 1.15 and relative_error(actual, model(IDS)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spelling", "checkpoint", "dtype", "size"),
    [
        (plain, torch.float32, torch.float32, 4),
        (plain, torch.bfloat16, torch.float32, 2),
        (scaled_in_float32, torch.bfloat16, torch.bfloat16, 2),
        (under_autocast, torch.bfloat16, torch.float32, 2),
    ],
)
def test_unquantized(spelling, checkpoint, dtype, size, tmp_path):
    model = Tied(spelling).to(checkpoint).to(dtype)
    (actual, found), expected = exported(model, tmp_path), model(IDS)
    assert size < found < size + 0.15
    assert relative_error(actual, expected) < (1e-6 if spelling is plain else 5e-3)


def test_a_lookup_is_not_rounded_as_autocast_rounds_the_layer(tmp_path):
    model = Tied(lambda model, x: (x, under_autocast(model, x)))
    (rows, _), _ = exported(model, tmp_path)
    assert torch.equal(rows, model.table(IDS))


def test_a_weight_that_the_model_widens_is_frozen_in_16_bits():
    model = Tied(lambda model, x: F.linear(x.float(), model.table.weight.float())).bfloat16()
    assert relative_error((compiled := Compiled(model, freeze=True))(IDS), model(IDS)) < 1e-6
    assert "gemm_bfloat16" in [kernel.kind for kernel in compiled.report.kernels]
