"""Recognizing operands that are one known number everywhere."""

import torch
from torch.fx import Node

from .nodes import argument, first_input
from .values import is_plain, value_of
from .views import SIMPLE_VIEWS

aten = torch.ops.aten

Number = bool | int | float

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
REALS = FLOATS | INTEGERS | {torch.bool}

# Each factory with the number that it fills in, or the name of the argument that holds it.
FILLS: dict[object, int | str] = {
    aten.full.default: "fill_value",
    aten.full_like.default: "fill_value",
    aten.new_full.default: "fill_value",
    aten.fill.Scalar: "value",
    aten.scalar_tensor.default: "s",
    aten.zeros.default: 0,
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.ones.default: 1,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
}
RANGES = frozenset({aten.arange.default, aten.arange.start, aten.arange.start_step})


def rounded(number: Number, dtype: torch.dtype) -> Number | None:
    """`number` as a tensor of `dtype` holds it, or None if it overflows."""
    try:
        return torch.full((), number, dtype=dtype, device="cpu").item()
    except (RuntimeError, OverflowError):
        return None


def uniform_value(operand: object) -> Number | None:
    """The number that a Python scalar is, or that a tensor holds in every element."""
    if not isinstance(operand, Node):
        return operand if isinstance(operand, Number) else None
    while operand.target in SIMPLE_VIEWS:
        operand = first_input(operand)
    fill = FILLS.get(operand.target)
    if fill is None or not is_plain(operand) or value_of(operand).dtype not in REALS:
        return None
    number = argument(operand, fill) if isinstance(fill, str) else fill
    return rounded(number, value_of(operand).dtype) if isinstance(number, Number) else None
