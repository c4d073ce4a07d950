"""The benchmark's models, pretrained where it says so, against eager."""

import pytest
import torch

from benchmarks import accuracy, workloads
from benchmarks.operators import computing_operators
from torchkiln.torch_ext import export, load

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["mlp-b1", "ranker-b1", "minilm-b8-s128", "distilgpt2-b1-s64", "mobilenetv3-b1"])
@torch.no_grad()
def test_inference_matches_eager_and_leaves_no_computing_to_aten(name):
    model, args = workloads.build(name)
    compiled = torch.compile(model, backend="kiln")
    assert accuracy.relative_error(compiled(*args), model(*args)) <= 1e-4
    assert computing_operators(lambda: compiled(*args)) == {}


@pytest.mark.parametrize("name", ["ranker-b256", "minilm-b1-s16", "resnet18-b1"])
@torch.no_grad()
def test_an_exported_model_matches_eager(name, tmp_path):
    model, args = workloads.build(name)
    export(model, args, tmp_path / "model.kiln")
    program = load(tmp_path / "model.kiln")
    assert accuracy.relative_error(program(*args), model(*args)) <= 1e-4
    assert computing_operators(lambda: program(*args)) == {}
