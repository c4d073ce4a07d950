"""Models in bfloat16 and float16: weights stay in 16 bits, and get all that float32 gets."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from torchkiln.torch_ext import export, load, targets
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ..harness import Compiled
from .quantization.models import Branching, Language, perceptron

pytestmark = pytest.mark.slow

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
MODELS = {
    "perceptron": lambda: (perceptron(), torch.randn(100, 70)),
    "convolutions": lambda: (Branching(), torch.randn(2, 3, 32, 32)),
    "encoder": lambda: (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), torch.randn(2, 20, 64)),
}


def routines(compiled):
    return [kernel.kind for kernel in compiled.report.kernels]


@pytest.fixture(autouse=True)
def _no_instructions_for_halves(monkeypatch):
    monkeypatch.setattr(targets, "_HALF_PRODUCTS", {})


@HALVES
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_as_accurate_as_eager_in_as_few_kernels_as_float32(name, freeze, dtype):
    wide, x = MODELS[name]()
    half, x = copy.deepcopy(wide).to(dtype), x.to(dtype)
    wide.load_state_dict(half.state_dict())
    ours, in_float = Compiled(half, freeze=freeze), Compiled(wide, freeze=freeze)
    actual, expected = ours(x), in_float(x.float())
    assert actual.dtype == dtype and relative_error(actual, expected) <= 1.5 * relative_error(half(x), expected)
    assert not ours.fallbacks and len(routines(ours)) <= len(routines(in_float)) + 1  # The input is widened.


@pytest.fixture
def plan_for(monkeypatch):
    def pretend(feature):
        features = targets.cpu_features() - {"amx_bf16"} | {feature}
        monkeypatch.setattr(targets, "cpu_features", lambda: features)
        monkeypatch.setattr(targets, "tile_refusal", lambda: "This CPU may have none.")
        monkeypatch.setattr(targets, "_HALF_PRODUCTS", {"bfloat16": {feature}})

    return pretend


@torch.no_grad()
def test_a_cpu_that_multiplies_bfloat16_gets_pairs(plan_for):
    plan_for("dots")
    model, x = perceptron().bfloat16(), torch.randn(9, 70).bfloat16()
    compiled = Compiled(model, freeze=True).check(x)
    assert routines(compiled).count("gemm_bfloat16_pairs") == 2


@torch.no_grad()
def test_live_weights_meet_packed_activations(plan_for):
    plan_for("dots")
    model, x = perceptron().bfloat16(), torch.randn(19, 70).bfloat16()
    compiled = Compiled(model).check(x)
    model[0].weight.neg_()
    assert "gemm_bfloat16_pairs" in routines(compiled.check(x))


@pytest.mark.parametrize(("feature", "freeze"), [("dots", False), ("amx_bf16", False), ("amx_bf16", True)])
@torch.no_grad()
def test_a_convolution_gets_pairs_and_with_amx_not_winograds_method(feature, freeze, plan_for):
    plan_for(feature)
    x = torch.randn(1, 32, 28, 28).bfloat16().contiguous(memory_format=torch.channels_last)
    compiled = Compiled(nn.Conv2d(32, 32, 3, padding=1).bfloat16(), freeze=freeze).check(x)
    assert "gemm_bfloat16_pairs" in routines(compiled)


@pytest.mark.parametrize("feature", ["dots", "amx_bf16"])
@torch.no_grad()
def test_long_attention_is_left_to_aten_only_with_amx(feature, plan_for):
    plan_for(feature)
    compiled = Compiled(nn.functional.scaled_dot_product_attention).check(*torch.randn(3, 1, 1, 512, 32).bfloat16())
    assert bool(compiled.fallbacks) == (feature == "amx_bf16")


@HALVES
@torch.no_grad()
def test_a_program_holds_16_bits_and_a_tied_table_once(dtype, tmp_path):
    model, ids, path = Language().to(dtype), torch.randint(5000, (3, 7)), tmp_path / "model.kiln"
    export(model, (ids,), path)
    assert relative_error(load(path)(ids), model(ids)) < 0.02
    assert sum(each.nbytes for each in load_file(path).values() if each.dtype != torch.uint8) < 1.1 * 5000 * 66 * 2


@HALVES
@torch.no_grad()
def test_frozen_under_autocast(dtype):
    model, x = perceptron()[:4], torch.randn(30, 70)
    with torch.autocast("cpu", dtype):
        found, expected = (compiled := Compiled(model, freeze=True))(x), model(x)
    assert found.dtype == expected.dtype and relative_error(found, expected) < 0.02
    assert any(str(dtype).removeprefix("torch.") in each for each in routines(compiled))


@HALVES
def test_training_and_autocast(dtype):
    model, x = perceptron()[:4], torch.randn(30, 70)

    def mixed(x):
        with torch.autocast("cpu", dtype):
            return model(x)

    half = copy.deepcopy(model).to(dtype)
    for program, owner, given in (mixed, model, x), (half, half, x.to(dtype)):
        compiled = Compiled(program)
        found = [
            torch.autograd.grad(y.float().square().sum(), [*each.parameters()])
            for y, each in ((compiled(given), owner), (program(given), owner), (model(x), model))
        ]
        for ours, eager, exact in zip(*found):
            assert ours.dtype == eager.dtype and relative_error(ours, exact) <= 1.5 * relative_error(eager, exact)
        assert not compiled.fallbacks


def test_max_pooling_finds_its_winners_among_unrounded_values():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3)).bfloat16()
    x = torch.randn(2, 3, 20, 20).bfloat16()
    ours, eager = (
        torch.autograd.grad(run(x).float().square().sum(), model[0].weight)[0] for run in (Compiled(model), model)
    )
    assert relative_error(ours, eager) < 0.1


@torch.no_grad()
def test_selections_see_a_layers_result_as_it_is_rounded():
    def selections(y):
        found = y.cummax(1), y.max(1), y.sort(dim=1, stable=True), y == y.amax(1, keepdim=True)
        return found, torch.isin(y, y[0].float().bfloat16()), torch.searchsorted(y[:, :9].sort().values, y)

    x, weight = (torch.randint(-30, 30, shape).bfloat16() for shape in ((6, 40), (40, 200)))  # The sums are exact.
    Compiled(lambda x, weight: selections(x @ weight)).check(x, weight, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_winograd_with_blocks_of_many_tiles_and_a_last_of_one(dtype):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Then 676 tiles go in blocks of 25.
    try:
        layer, x = nn.Conv2d(64, 64, 3, padding=1).to(dtype), torch.randn(1, 64, 104, 104).to(dtype)
        compiled = Compiled(layer, freeze=True)
        assert relative_error(compiled(x), copy.deepcopy(layer).float()(x.float())) < 0.01
    finally:
        torch.set_num_threads(threads)
    assert any(name.startswith("winograd") for name in routines(compiled))
