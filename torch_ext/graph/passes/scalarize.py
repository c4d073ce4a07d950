"""Pass constant tensors that hold one number as Python scalars, where neither promotion nor rounding changes."""

import torch
from torch.fx import Node
from torch.fx.node import Target

from ..editor import Editor, rule
from ..literals import FLOATS, INTEGERS, REALS, Number, rounded, uniform_value
from ..nodes import argument
from ..values import all_equal, is_plain, value_of

aten = torch.ops.aten

_COMMUTATIVE = frozenset({aten.add.Tensor, aten.mul.Tensor})
# Each comparison with its form for a scalar on the right, and for one that was on the left.
_COMPARISONS: dict[object, tuple[Target, Target]] = {
    aten.eq.Tensor: (aten.eq.Scalar, aten.eq.Scalar),
    aten.ne.Tensor: (aten.ne.Scalar, aten.ne.Scalar),
    aten.lt.Tensor: (aten.lt.Scalar, aten.gt.Scalar),
    aten.le.Tensor: (aten.le.Scalar, aten.ge.Scalar),
    aten.gt.Tensor: (aten.gt.Scalar, aten.lt.Scalar),
    aten.ge.Tensor: (aten.ge.Scalar, aten.le.Scalar),
}


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def _as_scalar(constant: object, partner: object, node: Node) -> Number | None:
    """The scalar that acts like `constant` beside `partner`: both must leave the partner's dtype in charge."""
    if not isinstance(constant, Node) or not isinstance(partner, Node) or not is_plain(partner):
        return None
    number = uniform_value(constant)
    if number is None:
        return None
    own, other = value_of(constant), value_of(partner)
    if other.dtype not in REALS or not all_equal(other.shape, value_of(node).shape):
        return None
    if own.dtype == other.dtype:
        return number
    if own.ndim > 0 or other.ndim == 0 or _category(own.dtype) > _category(other.dtype):
        return None
    # Kernels for low-precision dtypes take a scalar unrounded but may round a tensor, so it must make no difference.
    narrowed = rounded(number, other.dtype)
    return narrowed if narrowed == number or other.dtype in (torch.float32, torch.float64) else None


@rule(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
def scalar_operand(editor: Editor, node: Node) -> Node | None:
    left, right = node.args
    if node.target is aten.div.Tensor and value_of(node).device.type != "cpu":
        return None  # Accelerators multiply by the reciprocal of a scalar.
    if (number := _as_scalar(right, left, node)) is not None:
        return editor.emit(node.target, left, number, **node.kwargs)
    commutes = node.target in _COMMUTATIVE and argument(node, "alpha", 1) == 1
    if commutes and (number := _as_scalar(left, right, node)) is not None:
        return editor.emit(node.target, right, number)
    return None


@rule(*_COMPARISONS)
def scalar_comparison(editor: Editor, node: Node) -> Node | None:
    left, right = node.args
    direct, mirrored = _COMPARISONS[node.target]
    if (number := _as_scalar(right, left, node)) is not None:
        return editor.emit(direct, left, number)
    if (number := _as_scalar(left, right, node)) is not None:
        return editor.emit(mirrored, right, number)
    return None


@rule(aten.masked_fill.Tensor)
def scalar_fill(editor: Editor, node: Node) -> Node | None:
    x, mask, fill = node.args
    number = _as_scalar(fill, x, node)
    return None if number is None else editor.emit(aten.masked_fill.Scalar, x, mask, number)


RULES = (scalar_operand, scalar_comparison, scalar_fill)


def scalarize(editor: Editor) -> None:
    editor.apply(RULES)
