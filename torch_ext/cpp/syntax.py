"""C++ spellings of types, constants and operators."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..ir.dtypes import BITS
from ..ir.index import Axis
from ..ir.operators import SPECIAL_FUNCTIONS
from .libraries import SPECIAL_NAMESPACE

TYPES: Mapping[torch.dtype, str] = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    torch.int8: "int8_t",
    torch.int16: "int16_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
ACROSS_LANES: Mapping[str, str] = {
    "add": "reduce_sum",
    "mul": "reduce_prod",
    "maximum": "reduce_max",
    "minimum": "reduce_min",
    "bitwise_or": "reduce_any",
    "bitwise_and": "reduce_all",
}


class Bounds(NamedTuple):
    """This thread's part of a loop."""

    axis: Axis
    begin: str
    end: str


@dataclass(frozen=True)
class Block:
    """One vector's worth of a loop's axis."""

    axis: Axis
    lanes: int
    copy: int = 0  # In an unrolled step, which of its vectors this is.
    is_aligned: bool = True  # It starts at a multiple of its lanes.
    is_tail: bool = False  # Then `count` and `live` say which lanes are in use.
    bounds: Bounds | None = None
    rows: Bounds | None = None  # The loop around it, if this thread runs the whole axis at each of its steps.


def pointer_type(dtype: torch.dtype) -> str:
    return "Bits" if dtype == BITS else f"{TYPES[dtype]}*"


def value_type(dtype: torch.dtype, block: Block | None) -> str:
    if block is None:
        return TYPES[dtype]
    return f"Mask<{block.lanes}>" if dtype == torch.bool else f"Vec<{TYPES[dtype]}, {block.lanes}>"


def constant(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        return "INT64_MIN" if value == -(2**63) else f"{TYPES[dtype]}({value})"
    if math.isfinite(value):
        return f"{TYPES[dtype]}({float(value)!r})"
    magnitude = '__builtin_nan("")' if math.isnan(value) else "__builtin_inf()"
    return f"{TYPES[dtype]}({'-' if value < 0 else ''}{magnitude})"


def operation(operator: str, operands: Sequence[str]) -> str:
    """Every operator but `cast`. The headers define the functions for scalars and vectors alike."""
    if operator in _INFIX:
        return f" {_INFIX[operator]} ".join(operands)
    if operator in SPECIAL_FUNCTIONS:
        return f"{SPECIAL_NAMESPACE}apply<{SPECIAL_NAMESPACE}{operator}>({', '.join(operands)})"
    return f"-{operands[0]}" if operator == "neg" else f"{operator}({', '.join(operands)})"
