"""Triton spellings of types, constants and operators. The bare names are functions of prelude.py."""

import math
from collections.abc import Sequence

import torch

from ..ir.dtypes import name_of

_INFIX = {"add": "+", "sub": "-", "mul": "*", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ANY_TYPE = {
    "select": "tl.where({}, {}, {})",
    "abs": "tl.abs({})",
    "logical_not": "{} == 0",
    **{name: f"{name}({{}}, {{}})" for name in ("maximum", "minimum")},
    **{name: f"{{}} {symbol} {{}}" for name, symbol in _INFIX.items()},
}
_FLOATS = {
    "neg": "{} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero.
    "fma": "tl.fma({}, {}, {})",
    "div": "divide({}, {})",
    "div_trunc": "libdevice.trunc(divide({}, {}))",
    "div_floor": "float_div_floor({}, {})",
    "remainder": "float_remainder({}, {})",
    "round": "libdevice.rint({})",
    "round_to_half": "{}.to(tl.float16).to(tl.float32)",
    "round_to_bfloat16": "from_bfloat16(to_bfloat16({}))",
    **{name: f"{name}({{}})" for name in ("sqrt", "signbit", "sigmoid", "normal_cdf")},
}
_INTEGERS = {
    "neg": "0 - {}",
    "fma": "{} * {} + {}",
    "bitwise_not": "~{}",
    "signbit": "{} < 0",
    **{name: f"{name}({{}}, {{}})" for name in ("shift_left", "shift_right")},
    **{name: f"integer_{name}({{}}, {{}})" for name in ("div_trunc", "div_floor", "fmod", "remainder", "pow")},
}


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{name_of(dtype)}"


def constant(value: float, dtype: torch.dtype, shape: str = "[]") -> str:
    if value == 0 and math.copysign(1, value) < 0:  # Triton takes any zero for the positive one.
        bits = 8 * dtype.itemsize
        return f"tl.full({shape}, {-(2 ** (bits - 1))}, tl.int{bits}).to({type_name(dtype)}, bitcast=True)"
    number = float(value) if dtype.is_floating_point else int(value)
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {type_name(dtype)})"


def operation(operator: str, operands: Sequence[str], dtype: torch.dtype) -> str:
    """Every operator but `cast`. The type is the operands'."""
    if template := _ANY_TYPE.get(operator) or (_FLOATS if dtype.is_floating_point else _INTEGERS).get(operator):
        return template.format(*operands)
    assert dtype.is_floating_point, f"no Triton for {operator} of {dtype}"
    return f"libdevice.{operator}({', '.join(operands)})"


def conversion(value: str, source: torch.dtype, target: torch.dtype) -> str:
    """As in eager, a float is truncated to a wide integer and then wraps."""
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        value += ".to(tl.int64)"
    return f"{value}.to({type_name(target)})"


def from_memory(loaded: str, dtype: torch.dtype) -> str:
    forms = {torch.bool: "{} != 0", torch.float16: "{}.to(tl.float32)", torch.bfloat16: "from_bfloat16({})"}
    return forms.get(dtype, "{}").format(loaded)


def to_memory(value: str, dtype: torch.dtype) -> str:
    forms = {torch.bool: "{}.to(tl.int8)", torch.float16: "{}.to(tl.float16)", torch.bfloat16: "to_bfloat16({})"}
    return forms.get(dtype, "{}").format(value)
