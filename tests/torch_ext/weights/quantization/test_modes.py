"""The kinds of quantization that need no calibration."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

from torchkiln.torch_ext import calibrate, explain, export, load
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ...harness import Compiled
from .models import Branching, Language, layers_of, perceptron

MODES = {
    "int8": ("gemm_int8", 0.02),
    "int8-weights": ("gemm_int8_weights", 0.01),
    "bfloat16": ("gemm_bfloat16", 0.005),
}


def routines(compiled):
    """Whether bfloat16 is multiplied in pairs depends on the CPU."""
    return [kernel.kind.removesuffix("_pairs") for kernel in compiled.report.kernels]


@pytest.mark.parametrize("mode", [*MODES, "int4"])
def test_linear_layers_at_any_batch_and_after_new_weights(mode):
    routine, tolerance = MODES.get(mode, ("gemm_int4", 0.1))
    model = perceptron()
    compiled = Compiled(model, quantize=mode, dynamic=True, check=True)
    for rows in 9, 50:
        x = torch.randn(rows, 70)
        assert 1e-5 < relative_error(compiled(x), model(x)) < tolerance
        model.load_state_dict(perceptron().state_dict())
    assert routines(compiled).count(routine) == 2
    assert not compiled.fallbacks


@pytest.mark.parametrize("mode", MODES)
def test_convolutions(mode):
    routine, tolerance = MODES[mode]
    layers = nn.Conv1d(30, 64, 3, 2, 2), nn.ReLU(), nn.Conv1d(64, 96, 3, dilation=2, padding=1, groups=2)
    model, x = nn.Sequential(*layers), torch.randn(2, 30, 41)
    compiled = Compiled(model, quantize=mode)
    assert relative_error(compiled(x), model(x)) < tolerance and compiled(x).stride() == model(x).stride()
    assert routines(compiled).count(routine) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("mode", ["int8", "int8-weights", "int4", "bfloat16"])
def test_weights_of_any_float_type(mode, dtype):
    routine, tolerance = MODES.get(mode, ("gemm_int4", 0.1))
    model, x = perceptron().to(dtype), torch.randn(9, 70).to(dtype)
    actual = (compiled := Compiled(model, quantize=mode))(x)
    assert actual.dtype == dtype and relative_error(actual, model(x)) < tolerance + 0.01
    assert routines(compiled).count(routine) == 2


def test_a_device_without_kernels_is_named():
    model, x = nn.Linear(64, 64, device="meta"), torch.empty(3, 64, device="meta")
    with pytest.warns(RuntimeWarning, match="did not quantize this graph.*a tensor on meta"):
        assert torch.compile(model, backend="kiln", options={"quantize": "int8"})(x).shape == (3, 64)


def test_each_row_and_image_has_its_own_scale():
    scales = torch.tensor([1e-6, 1, 1e6, 0])
    for model, shape in (
        (nn.Linear(64, 96, bias=False), [64]),
        (nn.Conv2d(32, 32, 3, padding=1, bias=False), [32, 6, 6]),
    ):
        x = torch.randn(4, *shape) * scales.view(-1, *[1] * len(shape))
        x[1, 0] = torch.nan
        actual, expected = Compiled(model, quantize="int8")(x), model(x)
        assert relative_error(actual[0], expected[0]) < 0.02 and relative_error(actual[2], expected[2]) < 0.02
        assert actual[1].isnan().all() and actual[3].abs().max() < 1e-20


def test_outliers_that_a_norm_makes_are_smoothed_into_the_weights():
    model, x = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128)), torch.randn(64, 128)
    model[0].weight[:3] = 100
    model[1].weight[:, :3] /= 100
    assert relative_error(Compiled(model, quantize="int8")(x), model(x)) < 0.03


def test_what_would_be_slower_stays_in_float_and_explain_says_so(tmp_path):
    layers = (
        nn.Conv2d(32, 32, 3, groups=32),
        nn.Conv2d(32, 64, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 4),
    )
    report = explain(nn.Sequential(*layers), torch.randn(1, 32, 16, 16), options={"quantize": "int8"})
    depthwise, dense, tiny = report.layers
    assert (depthwise.kind, dense.kind, tiny.kind) == ("float32", "int8-rows", "float32")
    assert depthwise.error == 0 and 1e-3 < dense.error < 0.03 and "slower" in tiny.reason
    report.save(tmp_path / "report.html")
    for text in str(report), (tmp_path / "report.html").read_text():
        assert f"{dense.error:.1e}" in text and depthwise.reason in text


@pytest.mark.slow
def test_a_table_is_stored_in_bytes_once_even_if_tied(tmp_path):
    model, ids = Language(), torch.randint(5000, (3, 7))
    assert [layer.kind for layer in layers_of(model, ids, quantize="int8")] == ["int8-rows"] * 3
    export(model, (ids,), tmp_path / "model.kiln", options={"quantize": "int8"}, dynamic_shapes=({1: Dim("length")},))
    program = load(tmp_path / "model.kiln")
    assert relative_error(program(ids[:, :1]), model(ids[:, :1])) < 0.03
    assert (tmp_path / "model.kiln").stat().st_size < 0.5 * model.table.weight.nbytes
    for bad in -1, 5000:
        with pytest.raises(IndexError):
            program(torch.full((3, 2), bad))


@pytest.mark.slow
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_short_table_is_stored_once_if_tied(calibrated, tmp_path):
    model, ids = Language(4000), torch.randint(4000, (8, 32))
    how = calibrate(model, [(ids,)], quantize="int4") if calibrated else "int8"
    export(model, (ids,), path := tmp_path / "model.kiln", options={"quantize": how})
    assert relative_error(load(path)(ids), model(ids)) < (0.15 if calibrated else 0.03)
    assert sum(each.nbytes for each in load_file(path).values()) < model.table.weight.nbytes


def test_a_network_of_branches():
    model, x = Branching(), torch.randn(2, 3, 20, 20)
    assert relative_error(Compiled(model, quantize="int8")(x), model(x)) < 0.02


def test_gradients_and_unknown_kinds_are_refused():
    with torch.enable_grad(), pytest.raises(Exception, match=r"'quantize' is for inference"):
        Compiled(perceptron(), quantize="int8")(torch.randn(2, 70))
    with pytest.raises(ValueError, match=r"'int3'. Known: 'bfloat16', 'int8', 'int8-weights', 'int4', or a profile"):
        Compiled(perceptron(), quantize="int3")
    with torch.inference_mode(), pytest.raises(Exception, match=r"cannot quantize weights that were made under"):
        Compiled(perceptron(), quantize="int8")(torch.randn(2, 70))


@pytest.mark.parametrize("mode", ["int8", "int8-weights"])
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_inputs_and_weights_of_any_finite_scale(kind, mode):
    layer = nn.Linear(257, 129, bias=False) if kind == "linear" else nn.Conv2d(64, 64, 1, bias=False)
    x, weight = torch.randn((9, 257) if kind == "linear" else (2, 64, 9, 9)), layer.weight.clone()
    compiled = Compiled(layer, quantize=mode)
    for of_input, of_weight in (1e-37, 1), (1e-33, 1), (1e35, 1), (5e37, 0.1), (1e-30, 1e33), (1e30, 1e-33):
        layer.weight.copy_(weight * of_weight)
        actual, expected = compiled(x * of_input).double(), layer(x * of_input).double()
        assert 1e-5 < (actual - expected).norm() / expected.norm() < 0.03, (of_input, of_weight)


def test_groups_of_odd_widths_are_left_in_float32():
    model, x = nn.Conv2d(66, 128, 3, groups=2), torch.randn(2, 66, 9, 9)
    compiled = Compiled(nn.Sequential(model), quantize="int8")
    with pytest.warns(RuntimeWarning, match="not a multiple of four"):
        assert relative_error(compiled(x), model(x)) < 1e-5
