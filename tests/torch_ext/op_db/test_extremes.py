"""Extreme and special values. `python -m tests.torch_ext.op_db --modes extremes` tries every operator."""

import pytest
import torch
import torch.nn.functional as F

from ..harness import Compiled, check
from ..tensors import NAN, finite
from .extremes import judge

pytestmark = pytest.mark.slow

NAMES = ["ldexp", "std", "std_mean", "var", "native_layer_norm", "logaddexp", "hypot"]
NAMES += [f"nn.functional.{name}" for name in ("smooth_l1_loss", "hardswish", "group_norm", "interpolate.linear")]


@pytest.mark.parametrize("name", NAMES)
def test_against_eager(name):
    outcome = judge(name)
    assert outcome["verdict"] == "right", outcome["why"]


def test_moments_at_any_scale():
    scales = torch.tensor([1e-38, 1e-25, 1, 1e20, 5e37])[:, None]
    x = finite(5, 700) * scales
    results = check(lambda x: (x.std(1), *torch.std_mean(x, 1), x.t().std(0)), x)(x)
    torch.testing.assert_close(results, (x.std(1), *torch.std_mean(x, 1), x.std(1)), rtol=1e-5, atol=0)


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_a_nan_target_gives_a_nan_gradient(beta):
    x, target = torch.tensor([0.5, 1.0, 4.0], requires_grad=True), torch.tensor([0.0, NAN, 9.0])
    Compiled(lambda x, y: torch._C._nn.smooth_l1_loss(x, y, 2, beta) + F.huber_loss(x, y))(x, target).backward()
    assert x.grad.isnan().tolist() == [False, True, False]
