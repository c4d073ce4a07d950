"""Calibration, the regions that it forms, its guard, and its files."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

from torchkiln.torch_ext import Profile, calibrate, export, load
from torchkiln.torch_ext.graph.primitives import kiln
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ...harness import Compiled
from .models import Branching, Language, layers_of, perceptron

pytestmark = pytest.mark.slow


def rows(count=4):
    return [torch.randn(60 + number, 70) for number in range(count)]


def test_activations_stay_in_bytes_through_pooling_relu_maxima_and_concatenation():
    model, x = Branching(), torch.randn(2, 3, 24, 24)
    profile = calibrate(model, (torch.randn(4, 3, 24, 24) for _ in range(3)))
    compiled = Compiled(model, quantize=profile, check=True)
    assert relative_error(compiled(x), model(x)) < 0.02
    [compilation] = compiled.compilations
    results = [result for kernel in compiled.report.kernels for result in kernel.results]
    assert all(result.startswith("uint8") for result in results[:-2]), " ".join(results)
    assert len(compilation.module.graph.find_nodes(op="call_function", target=kiln.dequantize.default)) == 1


def test_a_dequantization_cancels_against_the_next_quantization():
    class Pyramid(nn.ModuleList):
        def forward(self, x):
            x = self[0](x)
            return self[1](x), self[2](torch.max_pool2d(x, 2))

    model, x = Pyramid(nn.Conv2d(32, 32, 3) for _ in range(3)), torch.randn(2, 32, 14, 14)
    compiled = Compiled(model, quantize=calibrate(model, [x]))
    assert max(map(relative_error, compiled(x), model(x))) < 0.03
    assert any("cancel_dequantize" in record.rewrites for record in compiled.report.graphs[0].passes)


def test_methods_that_clip_resolve_the_bulk_better():
    model, x = nn.Conv2d(32, 32, 1), torch.randn(4, 32, 45, 45)
    spiked = x.clone()
    spiked[0, 0, 0, 0] = 60
    errors = {}
    for method in "minmax", "percentile", "mse":
        errors[method] = relative_error(Compiled(model, quantize=calibrate(model, [spiked], method))(x), model(x))
    assert errors["percentile"] < errors["minmax"] / 3 and errors["mse"] < errors["minmax"]


def test_outlier_channels_are_smoothed_into_the_weights():
    model, sizes = nn.Linear(70, 96), torch.ones(70).index_fill(0, torch.tensor([3, 40]), 200)
    model.weight /= sizes
    *batches, x = ((each + 2) * sizes for each in rows(5))
    assert relative_error(Compiled(model, quantize=calibrate(model, batches))(x), model(x)) < 0.03


def test_one_row_is_not_taken_for_all():
    model, x = perceptron(), torch.randn(9, 70)
    assert relative_error(Compiled(model, quantize=calibrate(model, [x[:1]]))(x), model(x)) < 0.02


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.rare = nn.Linear(70, 96), nn.Linear(96, 96), nn.Linear(96, 96)

    def forward(self, x, rare=False):
        x = self.first(x).relu()
        torch._dynamo.graph_break()
        return {"y": self.second(self.rare(x) if rare else self.second(x))}


def test_a_saved_profile_holds_across_batch_sizes_graph_breaks_and_unseen_branches(tmp_path):
    model, (a, b, c, _) = Broken(), rows()
    calibrate(model, [a, (b,), {"x": c}]).save(tmp_path / "model.profile")
    profile, twin = Profile.load(tmp_path / "model.profile"), copy.deepcopy(model)
    compiled = Compiled(twin, quantize=profile, dynamic=None, fullgraph=False)
    for count, rare in (1, False), (33, False), (5, True):
        x = torch.randn(count, 70)
        assert 1e-4 < relative_error(compiled(x, rare)["y"], model(x, rare)["y"]) < 0.03
    assert [layer.kind for layer in layers_of(twin, a, quantize=profile)] == ["int8"] * 3


def test_a_profile_is_refused_for_another_model_or_changed_weights():
    model, x = perceptron(), torch.randn(9, 70)
    profile = calibrate(model, rows())
    with pytest.raises(Exception, match="made for another model"):
        Compiled(perceptron(), quantize=profile)(x)
    shared = Compiled(lambda model, x: model(x), quantize=profile)
    shared(model, x)
    with pytest.raises(ValueError, match="made for another model"):
        shared(perceptron(), x)
    model[3].weight[0, 0] += 1
    with pytest.raises(ValueError, match="Calibrate again"):
        shared(model, x)


def test_the_guard_widens_the_sensitive_layer_first():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(70, 70, bias=False), nn.Tanh()) for _ in range(4)))
    model[1][0].weight[1:20:2] = model[1][0].weight[:20:2]  # Equal channels, whose large weights cancel.
    model[2][0].weight[:, :20] += torch.tensor([9, -9] * 10)
    batches = rows()
    loose, fair, strict = (calibrate(model, batches, tolerance=each) for each in (10, 0.03, 0))
    assert repr(calibrate(model, [batches[0][:0], *batches], tolerance=0.03)).count(" 1 float32") == 1
    kinds = [[layer.kind for layer in layers_of(model, batches[0], quantize=each)] for each in (loose, fair, strict)]
    assert "float32" not in kinds[0] and kinds[2] == ["float32"] * 4
    assert [kind == "float32" for kind in kinds[1]] == [False, False, True, False]
    assert loose.error > 0.03 >= fair.error > 1e-3 > strict.error
    x = torch.cat(batches)
    assert relative_error(Compiled(model, quantize=fair)(x), model(x)) == pytest.approx(fair.error, 0.01)


def test_what_the_guard_widened_stays_wide_where_the_graph_breaks_elsewhere():
    model, x = perceptron(), torch.randn(9, 200)
    profile = calibrate(model, rows(1), tolerance=0)
    assert [layer.kind for layer in layers_of(model[3], x, quantize=profile)] == ["float32"]
    model, x = Branching().stem, torch.randn(2, 3, 24, 24)
    assert [layer.kind for layer in layers_of(model[0], x, quantize=calibrate(model, [x], tolerance=0))] == ["float32"]


def test_the_guard_takes_refilled_batches_overwritten_inputs_and_shapes_that_depend_on_values():
    layer, store = nn.Linear(70, 96), torch.empty(200, 70)
    batches = (store.normal_() for _ in range(2))
    assert 1e-3 < calibrate(lambda x: layer(x.mul_(2)), batches, tolerance=0.05).error < 0.02
    assert calibrate(lambda x: (y := layer(x))[y > 1], [store], tolerance=0.05).error < 1e-3


def test_a_model_in_training_mode_is_refused_unchanged():
    model, x = Branching().train(), torch.randn(2, 3, 24, 24)
    before = copy.deepcopy(model.state_dict())
    for each in model, lambda x: model(x):
        with pytest.raises(ValueError, match=r"model.eval\(\)"):
            calibrate(each, [x])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"model.eval\(\)"):
        calibrate(perceptron().append(nn.Dropout()), rows(1), tolerance=0.1)


def test_zeros_give_no_range():
    model, x = nn.Conv2d(32, 32, 3), torch.randn(2, 32, 9, 9)
    assert relative_error(Compiled(model, quantize=calibrate(model, [x[:0], x * 0]))(x), model(x)) < 0.02


def test_a_norm_with_mostly_dead_gains_has_no_outliers():
    model, [x] = nn.Sequential(nn.LayerNorm(70), nn.Linear(70, 96)), rows(1)
    model[0].weight[:40] = 0
    model[0].bias.normal_()
    assert relative_error(Compiled(model, quantize="int8")(x), model(x)) < 0.02


def test_a_model_with_nothing_to_quantize_warns():
    with pytest.warns(RuntimeWarning, match="nothing to quantize"):
        calibrate(nn.LayerNorm(70), [torch.randn(9, 70)])


def test_a_bfloat16_model_is_calibrated():
    model, x = Branching().bfloat16(), torch.randn(2, 3, 24, 24).bfloat16()
    compiled = Compiled(model, quantize=calibrate(model, [x]))
    assert relative_error(compiled(x), model(x)) < 0.03 and "gemm_int8" in str(compiled.report)


def test_a_calibrated_program_with_a_tied_table_exports(tmp_path):
    model, ids = Language(), torch.randint(5000, (4, 60))
    options = {"quantize": calibrate(model, [ids, ids.flip(0)[:, :50]])}
    export(model, (ids,), tmp_path / "model.kiln", options=options, dynamic_shapes=({0: Dim("batch")},))
    assert relative_error(load(tmp_path / "model.kiln")(ids[:1]), model(ids[:1])) < 0.03
    assert (tmp_path / "model.kiln").stat().st_size < 0.5 * model.table.weight.nbytes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batches": []}, "at least one batch"),
        ({"batches": torch.ones(2, 70)}, r"pass \[batch\]"),
        ({"batches": [torch.full((2, 70), torch.nan)]}, "NaN or infinity"),
        ({"batches": [], "method": "entropy"}, "'entropy'. Known: 'minmax', 'percentile', 'mse'"),
        ({"batches": [[torch.ones(2, 70), torch.ones(2)]]}, "Leave labels out"),
        ({"batches": [{"input": torch.ones(2, 70), "labels": torch.ones(2)}]}, "Leave labels out"),
        ({"batches": [], "quantize": "bfloat16"}, "The others need no data"),
        ({"batches": [], "tolerance": -1}, "from 0 up"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        calibrate(perceptron(), **settings)


def test_a_model_that_dynamo_skips_is_a_warning_with_the_reason():
    with pytest.warns(RuntimeWarning, match="allow_rnn"):
        assert not calibrate(nn.Sequential(nn.GRU(8, 8)), [torch.randn(3, 2, 8)]).recipes


def fixed_model():
    """As it was when profile-1.kiln was calibrated, on 200 rows of normal numbers with outliers in channel 0."""
    model = nn.Linear(64, 96, bias=False)
    model.weight.copy_((torch.arange(96 * 64).view(96, 64) * 7919 % 257 - 128) / 1024)
    return model


def test_a_profile_of_format_1_opens_and_a_damaged_one_does_not(tmp_path):
    path, model, x = Path(__file__).with_name("profile-1.kiln"), fixed_model(), torch.randn(50, 64)
    [recipe] = (profile := Profile.load(path)).recipes.values()
    assert recipe.kind == "int8-rows" and recipe.smoothing[0] > 1.5
    assert relative_error(Compiled(model, quantize=profile)(x), model(x)) < 0.1
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        Profile.load(tmp_path / "cut")
    with pytest.raises(ValueError, match="no torchkiln program"):
        load(path)


def test_a_profile_of_format_2_opens():
    profile, model, x = Profile.load(Path(__file__).with_name("profile-2.kiln")), fixed_model(), torch.randn(50, 64)
    [recipe] = profile.recipes.values()
    assert profile.quantize == recipe.kind == "int4" and recipe.stored.shape == (96, 36)
    assert relative_error(Compiled(model, quantize=profile)(x), model(x)) < 0.15
