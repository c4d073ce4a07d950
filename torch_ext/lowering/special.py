"""Special functions. cpp/include/special.h computes them one element at a time, as ATen does."""

import math
from collections.abc import Callable

from ..ir.operators import BESSEL_FUNCTIONS, POLYNOMIALS
from ..ir.scalar import Scalar, apply, select
from .pointwise import PointwiseTable, unary
from .registry import aten

lowers = PointwiseTable()
pointwise = lowers.pointwise


def _polynomial(operator: str, is_shifted: bool) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda x, n: apply(operator, x + x - 1 if is_shifted else x, n)


def _unscaled(operator: str, growth: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda x: apply(operator, x) * apply("exp", growth(x))


for _name in (*BESSEL_FUNCTIONS, "erfcx", "ndtri"):
    pointwise(getattr(aten, f"special_{_name}").default)(unary(_name))
for _name in ("digamma", "erfinv"):
    pointwise(getattr(aten, _name).default)(unary(_name))
for _name in POLYNOMIALS:
    pointwise(getattr(aten, f"special_{_name}").default)(_polynomial(_name, is_shifted=False))
    if _name.startswith("chebyshev"):
        pointwise(getattr(aten, f"special_shifted_{_name}").default)(_polynomial(_name, is_shifted=True))
pointwise(aten.i0.default, aten.special_modified_bessel_i0.default)(_unscaled("i0e", abs))
pointwise(aten.special_i1.default, aten.special_modified_bessel_i1.default)(_unscaled("i1e", abs))
pointwise(aten.special_modified_bessel_k0.default)(_unscaled("scaled_modified_bessel_k0", Scalar.__neg__))
pointwise(aten.special_modified_bessel_k1.default)(_unscaled("scaled_modified_bessel_k1", Scalar.__neg__))


@pointwise(aten.special_spherical_bessel_j0.default)
def spherical_bessel_j0(x: Scalar) -> Scalar:
    return select(apply("eq", x, 0), 1, select(apply("eq", abs(x), math.inf), 0, apply("sin", x) / x))


@pointwise(aten.special_zeta.default)
def zeta(x: Scalar, other: Scalar) -> Scalar:
    return apply("zeta", x, other)


@pointwise(aten.polygamma.default)
def polygamma(n: Scalar, x: Scalar) -> Scalar:
    return apply("polygamma", n, x)
