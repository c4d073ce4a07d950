"""Models that torchao has quantized keep their levels, and run on our kernels."""

import re
import warnings

import pytest
import torch
from torch import nn
from torchao import quantization
from torchao.quantization import PerGroup

from torchkiln.torch_ext import explain, export, load
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ..harness import Compiled

pytestmark = pytest.mark.slow

# The routine, and the most that the file may take of the floats.
CONFIGS = {
    "int8 weights": (quantization.Int8WeightOnlyConfig, "gemm_int8_weights", 0.3),
    "int8 weights and activations": (quantization.Int8DynamicActivationInt8WeightConfig, "gemm_int8", 0.3),
    "int4 weights": (lambda: quantization.IntxWeightOnlyConfig(torch.int4, PerGroup(64)), "gemm_int4_weights", 0.25),
}


@pytest.mark.parametrize("name", CONFIGS)
@torch.no_grad()
def test_it_compiles_and_exports(name, tmp_path):
    config, routine, share = CONFIGS[name]
    model, x = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)).eval(), torch.randn(24, 1024)
    quantization.quantize_(model, config())
    tolerance = 2e-3 if "activations" in name else 1e-5  # An activation near a step may round the other way.
    compiled = Compiled(model, freeze=True)
    assert relative_error(compiled(x), model(x)) < tolerance
    assert [kernel.kind for kernel in compiled.report.kernels].count(routine) == 2
    large = [(each.name[:8], each.elements, each.format) for each in compiled.report.weights if each.elements > 1024]
    assert large == [(f"{n}.weight", 2**20, routine.removeprefix("gemm_").replace("_", "-")) for n in (0, 2)]
    export(model, (x,), path := tmp_path / "model.kiln")
    assert relative_error(load(path)(x), model(x)) < tolerance and path.stat().st_size < share * 8 * 2**20


@pytest.mark.parametrize("name", ["int8 weights", "int4 weights"])
@torch.no_grad()
def test_without_freeze_one_row_reads_the_levels_where_they_lie(name):
    model, x = nn.Sequential(nn.Linear(512, 512)).bfloat16(), torch.randn(1, 512).bfloat16()
    quantization.quantize_(model, CONFIGS[name][0]())
    assert relative_error((compiled := Compiled(model))(x), model(x)) < 0.01
    assert compiled.report.graphs[0].arena_bytes < 512 * 512 and not compiled.fallbacks


@torch.no_grad()
def test_atens_packed_int4():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            levels = torch.randint(16, (64, 256), dtype=torch.int32)
            self.register_buffer("levels", torch.ops.aten._convert_weight_to_int4pack_for_cpu(levels, 1))
            self.register_buffer("ranges", torch.randn(4, 64, 2))

        def forward(self, x):
            return torch.ops.aten._weight_int4pack_mm_for_cpu(x, self.levels, 64, self.ranges)

    compiled = Compiled(Packed(), freeze=True).check(torch.randn(5, 256))
    assert "gemm_int4_weights" in [kernel.kind for kernel in compiled.report.kernels]


@pytest.mark.parametrize("option", [None, "int8"])
@torch.no_grad()
def test_a_layout_without_a_kernel_is_named_or_quantized_anew(option):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))).bfloat16(), torch.randn(5, 256).bfloat16()
    quantization.quantize_(model[0], quantization.IntxWeightOnlyConfig(torch.int4, PerGroup(64)))
    quantization.quantize_(model[1], quantization.IntxWeightOnlyConfig(torch.int6, PerGroup(16)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = explain(model, x, options={"freeze": True, "quantize": option})
    others = "int8-rows" if option else "bfloat16"
    assert {each.name[0]: each.format for each in report.weights} == {"0": "int4-weights", "1": others, "2": others}
    named = re.findall(r"  (\d)\.weight.* no kernel", "".join(str(each.message) for each in caught))
    assert named == ([] if option else ["1"])
    assert relative_error(Compiled(model, freeze=True, quantize=option)(x), model(x)) < 0.03
