"""Replace powers and divisions by cheaper operators that give the same bits."""

import math

import torch
from torch.fx import Node

from ..editor import Editor, rule
from ..literals import FLOATS, INTEGERS, Number
from ..nodes import argument, first_input
from ..values import value_of

aten = torch.ops.aten

_WIDE_FLOATS = frozenset({torch.float32, torch.float64})
_ROOTS = {0.5: aten.sqrt.default, -0.5: aten.rsqrt.default, -1: aten.reciprocal.default}


def _exponent(node: Node, dtypes: frozenset[torch.dtype]) -> Number | None:
    """The literal exponent of a power that stays in one of `dtypes`."""
    exponent, dtype = argument(node, "exponent"), value_of(node).dtype
    keeps_dtype = dtype in dtypes and value_of(first_input(node)).dtype == dtype
    return exponent if keeps_dtype and isinstance(exponent, Number) else None


@rule(aten.pow.Tensor_Scalar)
def trivial_power(editor: Editor, node: Node) -> Node | None:
    exponent = _exponent(node, FLOATS | INTEGERS)
    if exponent == 0:
        return editor.emit_full(node, 1)  # Of NaN too.
    return first_input(node) if exponent == 1 else None


@rule(aten.pow.Tensor_Scalar)
def power_to_product(editor: Editor, node: Node) -> Node | None:
    x = first_input(node)
    if _exponent(node, FLOATS | INTEGERS) == 2:
        return editor.emit(aten.mul.Tensor, x, x)
    # In half precision the square in between would round, or overflow.
    exponent = _exponent(node, _WIDE_FLOATS | INTEGERS)
    if exponent == 3:
        return editor.emit(aten.mul.Tensor, editor.emit(aten.mul.Tensor, x, x), x)
    if _exponent(node, _WIDE_FLOATS) == -2:
        return editor.emit(aten.reciprocal.default, editor.emit(aten.mul.Tensor, x, x))
    return None


@rule(aten.pow.Tensor_Scalar)
def power_to_root(editor: Editor, node: Node) -> Node | None:
    """Roots and powers differ at -0.0 and -inf; eager takes the root in these dtypes on every device."""
    exponent = _exponent(node, _WIDE_FLOATS)
    return editor.emit(_ROOTS[exponent], first_input(node)) if exponent in _ROOTS else None


@rule(aten.div.Tensor, aten.div.Scalar)
def division_to_product(editor: Editor, node: Node) -> Node | None:
    """Only a power of two has an exact reciprocal, and only if both are normal numbers of the dtype."""
    x, divisor = node.args
    dtype = value_of(node).dtype
    if not isinstance(x, Node) or not isinstance(divisor, Number) or dtype not in FLOATS:
        return None
    smallest = torch.finfo(dtype).smallest_normal
    if abs(math.frexp(divisor)[0]) != 0.5 or not smallest <= abs(divisor) <= 1 / smallest:
        return None
    return editor.emit(aten.mul.Tensor, x, 1 / divisor)


RULES = (trivial_power, power_to_product, power_to_root, division_to_product)


def reduce_strength(editor: Editor) -> None:
    editor.apply(RULES)
