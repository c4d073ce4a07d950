"""The benchmark's models, pretrained where it says so, against eager."""

import pytest
import torch

from benchmarks import accuracy, workloads
from benchmarks.operators import computing_operators


@pytest.mark.parametrize("name", workloads.INFERENCE)
@torch.no_grad()
def test_inference_matches_eager_and_leaves_no_computing_to_aten(name):
    model, args = workloads.build(name)
    compiled = torch.compile(model, backend="kiln")
    assert accuracy.relative_error(compiled(*args), model(*args)) <= 1e-4
    assert computing_operators(lambda: compiled(*args)) == {}
