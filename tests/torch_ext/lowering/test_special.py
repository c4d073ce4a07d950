"""Special functions over their whole range, against eager in double precision."""

import pytest
import torch
from torch import special

from torchkiln.torch_ext.ir.operators import BESSEL_FUNCTIONS, POLYNOMIALS

from ..harness import Compiled
from ..tensors import INF, NAN

EDGES = torch.tensor([0.0, -0.0, 1, -1, 2, -2, INF, -INF, NAN], dtype=torch.float64)
LINE = torch.cat([EDGES, torch.logspace(-6, 2.4, 200).double(), -torch.logspace(-6, 1.3, 100).double()])
UNIT = torch.cat([EDGES, torch.logspace(-30, 0, 100).double(), torch.linspace(-1.1, 1.1, 201).double()])
MODIFIED = ("i0", "i1", "modified_bessel_i0", "modified_bessel_i1", "modified_bessel_k0", "modified_bessel_k1")
SHIFTED = [f"shifted_{name}" for name in POLYNOMIALS[:4]]

GROUPS = {
    "bessel": ([*BESSEL_FUNCTIONS, *MODIFIED, "spherical_bessel_j0"], LINE),
    "gamma and error": (["digamma", "erfcx", "log_ndtr"], LINE),
    "inverses": (["erfinv", "ndtri"], UNIT),
    "zeta": (["zeta"], torch.tensor([0.5, 1, 1.5, 2, 3, 7.5, 40]).double()[:, None], LINE[LINE.isfinite()]),
    "polynomials": ([*POLYNOMIALS, *SHIFTED], UNIT[UNIT.isfinite()], torch.tensor([-1, 0, 1, 2, 5.7, 20, 70])[:, None]),
}


@pytest.mark.parametrize("group", GROUPS)
def test_against_eager(group):
    names, *args = GROUPS[group]
    functions = [getattr(special, name) for name in names]
    compiled = Compiled(lambda *args: [function(*args) for function in functions])
    for name, function, actual in zip(names, functions, compiled(*args)):
        floor = 1e-6 if name.startswith("bessel") else 1e-9  # ATen's own error.
        torch.testing.assert_close(
            actual, function(*args), rtol=1e-7, atol=floor, equal_nan=True, msg=f"{name}: {{}}".format
        )
    assert not compiled.fallbacks


def test_polygamma():
    x = LINE[9:]
    for order, actual in enumerate(Compiled(lambda x: [special.polygamma(n, x) for n in range(5)])(x)):
        torch.testing.assert_close(actual, special.polygamma(order, x), rtol=1e-8, atol=1e-9)
