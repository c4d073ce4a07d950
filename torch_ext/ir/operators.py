"""The scalar operators that every target implements, each with PyTorch's semantics."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from .dtypes import highest, lowest


class Operator(NamedTuple):
    cost: float  # For each element, in additions.
    is_predicate: bool = False


def _rows(names: str, cost: float, is_predicate: bool = False) -> dict[str, Operator]:
    return dict.fromkeys(names.split(), Operator(cost, is_predicate))


BESSEL_FUNCTIONS = (
    *("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1"),
    *("i0e", "i1e", "scaled_modified_bessel_k0", "scaled_modified_bessel_k1"),
)
POLYNOMIALS = (
    *(f"chebyshev_polynomial_{kind}" for kind in "tuvw"),
    *("hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"),
)
SPECIAL_FUNCTIONS = (*BESSEL_FUNCTIONS, *POLYNOMIALS, "digamma", "polygamma", "zeta", "erfcx", "erfinv", "ndtri")

OPERATORS: Mapping[str, Operator] = {
    **_rows("add sub mul neg abs fma select cast copysign floor ceil trunc round", 1),
    **_rows("bitwise_and bitwise_or bitwise_xor bitwise_not logical_not", 1),
    **_rows("eq ne lt le gt ge signbit", 1, is_predicate=True),
    **_rows("maximum minimum shift_left shift_right round_to_half round_to_bfloat16", 2),
    **_rows("div sqrt", 6),
    **_rows("exp exp2 expm1 log log2 log10 log1p erf tanh sigmoid normal_cdf sin cos", 16),
    **_rows("remainder fmod div_floor div_trunc", 40),
    **_rows("pow erfc tan asin acos atan sinh cosh asinh acosh atanh lgamma atan2 hypot nextafter", 200),
    **dict.fromkeys(SPECIAL_FUNCTIONS, Operator(1000)),
}

# Arithmetic on booleans saturates.
_ON_BOOLEANS: Mapping[str, str] = {
    "add": "bitwise_or",
    "maximum": "bitwise_or",
    "mul": "bitwise_and",
    "minimum": "bitwise_and",
    "bitwise_not": "logical_not",
}


def operator_on(operator: str, dtype: torch.dtype) -> str:
    """The operator that does this one's work on the type."""
    return _ON_BOOLEANS.get(operator, operator) if dtype == torch.bool else operator


def identity(combine: str, dtype: torch.dtype) -> float:
    """Where a reduction with this operator starts."""
    starts = {"add": 0, "mul": 1, "maximum": lowest(dtype), "minimum": highest(dtype)}
    return {**starts, "bitwise_or": False, "bitwise_and": True}[combine]
