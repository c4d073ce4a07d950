"""Groups, error feedback and mixtures of experts, on transformers' own layers."""

import copy
import warnings

import pytest
import torch
import transformers
from torch import nn

from torchkiln.torch_ext import Profile, calibrate, explain, export, load
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ...harness import Compiled

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 4096, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "use_cache": False}


class Logits(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_config(config)
        self.eval()

    def forward(self, ids):
        return self.model(ids).logits


def llama():
    return Logits(transformers.LlamaConfig(**SIZES, intermediate_size=192, tie_word_embeddings=True))


def mixture():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return Logits(transformers.Qwen3MoeConfig(**SIZES, **experts, num_key_value_heads=1))


def routines(compiled):
    return [kernel.kind for kernel in compiled.report.kernels]


@pytest.mark.parametrize(("option", "tolerance"), [("int8", 0.03), ("int4", 0.15)])
def test_a_bfloat16_checkpoint_takes_groups_and_holds_its_table_once(option, tolerance, tmp_path):
    model, ids, path = llama().bfloat16(), torch.randint(4096, (2, 12)), tmp_path / "model.kiln"
    export(model, (ids,), path, options={"quantize": option})
    assert relative_error(load(path)(ids), copy.deepcopy(model).float()(ids)) < tolerance
    assert path.stat().st_size < 2 * model.model.lm_head.weight.numel() + 2**20
    formats = {each.name: each.format for each in explain(model, ids, options={"quantize": option}).weights}
    assert formats.pop("model.model.embed_tokens.weight") == ("int6" if option == "int4" else "int8-groups")
    assert set(formats.values()) == {"int4" if option == "int4" else "int8-groups"}


def test_groups_bear_outlier_channels():
    model, sizes = nn.Sequential(nn.RMSNorm(512), nn.Linear(512, 96)), torch.ones(512)
    sizes[[5, 300]] = 100
    model[1].weight /= sizes
    x = torch.randn(20, 512) * sizes
    by_row = relative_error(Compiled(model[1], quantize="int8")(model[0](x)), model(x))
    assert relative_error(Compiled(model, quantize="int8")(x), model(x)) < min(0.03, by_row / 5)


def test_error_feedback_beats_rounding_and_survives_a_file(tmp_path):
    model, mixing = nn.Linear(200, 96), torch.randn(200, 200) * torch.logspace(0, -2, 200)[:, None]
    *batches, x = (torch.randn(300, 200) @ mixing for _ in range(4))
    calibrate(model, batches, quantize="int4").save(tmp_path / "profile")
    compiled = Compiled(model, quantize=Profile.load(tmp_path / "profile"))
    rounded = relative_error(Compiled(model, quantize="int4")(x), model(x))
    assert relative_error(compiled(x), model(x)) < 0.7 * rounded and "gemm_int4" in routines(compiled)
    model.weight[0, 0] += 1
    with pytest.raises(ValueError, match="Calibrate again"):
        compiled(x)


@pytest.mark.parametrize("freeze", [False, True])
def test_experts_and_their_routing_are_generated(freeze):
    compiled = Compiled(mixture(), freeze=freeze, dynamic=True)
    for length in 12, 40:
        compiled.check(torch.randint(4096, (2, length)))
    assert not compiled.fallbacks


@pytest.mark.parametrize(
    ("option", "dtype", "tolerance"),
    [("int8", torch.float32, 0.03), ("int8-weights", torch.float16, 0.02), ("int4", torch.bfloat16, 0.2)],
)
def test_experts_are_quantized_and_their_router_is_not(option, dtype, tolerance):
    model, ids = mixture().to(dtype), torch.randint(4096, (2, 12))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchkiln")
        errors = map(relative_error, Compiled(model, quantize=option)(ids).flatten(0, 1), model(ids).flatten(0, 1))
    assert sorted(errors)[-4] < tolerance  # A token or two may go to another expert.
    [left] = (each for each in explain(model, ids, options={"quantize": option}).weights if not each.is_quantized)
    assert left.name.endswith("mlp.gate.weight") and "routes tokens" in left.reason


def test_a_large_weight_that_is_left_is_named_with_the_reason(tmp_path):
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Conv2d(64, 64, 9, groups=64))
    with pytest.warns(RuntimeWarning, match=r"1\.weight, 5,184 weights in float32: a depthwise convolution"):
        report = explain(model, torch.randn(1, 32, 12, 12), options={"quantize": "int8"})
    report.save(tmp_path / "report.html")
    for text in str(report), (tmp_path / "report.html").read_text():
        assert "78.0%" in text and "22.0%" in text and "1.weight" in text


def test_the_column_of_a_huge_weight_is_protected():
    model, x = nn.Linear(512, 96, bias=False), torch.randn(20, 512)
    model.weight[7, 100], x[:, 100] = 40 * model.weight.std(), 1000
    others = torch.arange(96) != 7
    assert relative_error(Compiled(model, quantize="int4")(x)[:, others], model(x)[:, others]) < 0.04


def test_a_calibrated_program_is_no_larger(tmp_path):
    model, ids = llama().bfloat16(), torch.randint(4096, (2, 90))
    for name, option in {"plain": "int4", "calibrated": calibrate(model, [ids], quantize="int4")}.items():
        export(model, (ids,), tmp_path / name, options={"quantize": option})
    assert (tmp_path / "calibrated").stat().st_size < 1.05 * (tmp_path / "plain").stat().st_size


def test_a_table_stays_tied_under_scaled_logits(tmp_path):
    config = transformers.GraniteConfig(**SIZES, intermediate_size=64, tie_word_embeddings=True, logits_scaling=8.0)
    export(Logits(config), (torch.randint(4096, (1, 9)),), tmp_path / "model", options={"quantize": "int4"})
    assert (tmp_path / "model").stat().st_size < 1.9 * 4096 * 128


def test_the_output_layer_keeps_more_bits_where_its_table_is_not_in_sight():
    report = explain(
        nn.Sequential(nn.Linear(512, 64), nn.Linear(64, 20_000)), torch.randn(3, 512), options={"quantize": "int4"}
    )
    assert [each.format for each in report.weights] == ["int4", "int6"]


def test_a_layer_with_several_uses_is_rounded_and_stored_once(tmp_path):
    layer, x = nn.Linear(1024, 1024), torch.randn(300, 1024)
    model = nn.Sequential(*[layer, nn.Tanh()] * 3)
    calibrate(model, [x], quantize="int4").save(tmp_path / "profile")
    export(model, (x,), tmp_path / "model", options={"quantize": Profile.load(tmp_path / "profile")})
    assert all((tmp_path / name).stat().st_size < layer.weight.numel() for name in ("profile", "model"))
    assert relative_error(load(tmp_path / "model")(x), model(x)) < 0.2
