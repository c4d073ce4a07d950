"""Laws that hold for every value, NaN, infinities, signed zeros and wrapping integers included."""

import math
from typing import Any

import torch
from torch.fx import Node

from ..editor import Editor, rule
from ..literals import FLOATS, INTEGERS, REALS, uniform_value
from ..nodes import argument, first_input
from ..values import is_plain, value_of

aten = torch.ops.aten

_ADDS = (aten.add.Tensor, aten.add.Scalar)
_SUBTRACTS = (aten.sub.Tensor, aten.sub.Scalar)
_MULTIPLIES = (aten.mul.Tensor, aten.mul.Scalar)
_ANDS = (aten.bitwise_and.Tensor, aten.bitwise_and.Scalar, aten.logical_and.default)
_ORS = (aten.bitwise_or.Tensor, aten.bitwise_or.Scalar, aten.logical_or.default)
_NOTS = (aten.bitwise_not.default, aten.logical_not.default)
_ROUNDINGS = (aten.floor.default, aten.ceil.default, aten.round.default, aten.trunc.default)

# The dtypes of the same kind that hold every value of each dtype.
_WIDER = {
    torch.bool: REALS,
    torch.uint8: {torch.int16, torch.int32, torch.int64},
    torch.int8: {torch.int16, torch.int32, torch.int64},
    torch.int16: {torch.int32, torch.int64},
    torch.int32: {torch.int64},
    torch.float16: {torch.float32, torch.float64},
    torch.bfloat16: {torch.float32, torch.float64},
    torch.float32: {torch.float64},
}


def _both_orders(node: Node) -> tuple[tuple[Any, Any], ...]:
    return (node.args[0], node.args[1]), (node.args[1], node.args[0])


def _has_dtype(operand: object, dtype: torch.dtype) -> bool:
    return isinstance(operand, Node) and is_plain(operand) and value_of(operand).dtype == dtype


def _is_zero(operand: object, dtype: torch.dtype, sign: int) -> bool:
    """Whether the operand is zero, and in floating point the zero of this sign."""
    number = uniform_value(operand)
    return number is not None and number == 0 and (dtype not in FLOATS or math.copysign(1, number) == sign)


@rule(*_MULTIPLIES)
def multiply_by_unit(editor: Editor, node: Node) -> Node | None:
    dtype = value_of(node).dtype
    for x, factor in _both_orders(node) if dtype in REALS else ():
        number = uniform_value(factor)
        if number == 1:
            return editor.broadcast(x, node)
        if number == -1 and dtype is not torch.bool and _has_dtype(x, dtype):
            return editor.broadcast(editor.emit(aten.neg.default, x), node)
    return None


@rule(*_MULTIPLIES)
def multiply_integer_by_zero(editor: Editor, node: Node) -> Node | None:
    vanishes = value_of(node).dtype in INTEGERS and any(uniform_value(x) == 0 for x in node.args)
    return editor.emit_full(node, 0) if vanishes else None


@rule(aten.div.Tensor, aten.div.Scalar)
def divide_by_one(editor: Editor, node: Node) -> Node | None:
    is_identity = value_of(node).dtype in FLOATS and uniform_value(node.args[1]) == 1
    return editor.broadcast(node.args[0], node) if is_identity else None


@rule(*_ADDS, *_SUBTRACTS)
def add_zero(editor: Editor, node: Node) -> Node | None:
    """-0.0 + 0.0 is 0.0, so floats may only lose an added -0.0 or a subtracted 0.0."""
    dtype = value_of(node).dtype
    if dtype not in REALS or argument(node, "alpha") != 1:
        return None
    if node.target in _SUBTRACTS:
        return editor.broadcast(node.args[0], node) if _is_zero(node.args[1], dtype, 1) else None
    return next((editor.broadcast(x, node) for x, zero in _both_orders(node) if _is_zero(zero, dtype, -1)), None)


@rule(aten.add.Tensor, aten.sub.Tensor)
def absorb_negation(editor: Editor, node: Node) -> Node | None:
    dtype, adds = value_of(node).dtype, node.target is aten.add.Tensor
    if dtype not in REALS or argument(node, "alpha") != 1:
        return None
    for x, y in _both_orders(node)[: 2 if adds else 1]:
        # In a narrower dtype the negation may wrap where the sum does not.
        if _has_dtype(y, dtype) and y.target is aten.neg.default and _has_dtype(x, dtype):
            return editor.emit(aten.sub.Tensor if adds else aten.add.Tensor, x, first_input(y))
    return None


@rule(aten.neg.default, *_NOTS)
def cancel_involution(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    return editor.broadcast(first_input(inner), node) if inner.target is node.target else None


@rule(aten.relu.default, aten.abs.default, aten.sign.default, *_ROUNDINGS)
def idempotent(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    return inner if inner.target is node.target or (node.target in _ROUNDINGS and inner.target in _ROUNDINGS) else None


@rule(aten.abs.default)
def abs_of_negation(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    if inner.target is not aten.neg.default or value_of(inner).dtype not in FLOATS:
        return None
    return editor.emit(aten.abs.default, first_input(inner))


@rule(*_ANDS, *_ORS)
def boolean_identity(editor: Editor, node: Node) -> Node | None:
    if value_of(node).dtype != torch.bool:
        return None
    if node.args[0] is node.args[1]:
        return editor.broadcast(node.args[0], node)
    neutral = node.target in _ANDS
    for x, constant in _both_orders(node):
        if isinstance(truth := uniform_value(constant), bool):
            return editor.broadcast(x, node) if truth == neutral else editor.emit_full(node, truth)
    return None


@rule(aten.where.self)
def decided_where(editor: Editor, node: Node) -> Node | None:
    condition, if_true, if_false = node.args
    truth = True if if_true is if_false else uniform_value(condition)
    return None if truth is None else editor.broadcast(if_true if truth else if_false, node)


@rule(aten.where.self)
def negated_where(editor: Editor, node: Node) -> Node | None:
    condition = first_input(node)
    if condition.target not in _NOTS or not _has_dtype(first_input(condition), torch.bool):
        return None
    return editor.emit(aten.where.self, first_input(condition), node.args[2], node.args[1])


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def empty_mask(editor: Editor, node: Node) -> Node | None:
    return editor.broadcast(node.args[0], node) if uniform_value(node.args[1]) is False else None


@rule(aten._to_copy.default)
def merge_casts(editor: Editor, node: Node) -> Node | None:
    inner = first_input(node)
    if inner.target is not aten._to_copy.default or not is_plain(first_input(inner)) or argument(node, "pin_memory"):
        return None
    source, middle, result = (value_of(x) for x in (first_input(inner), inner, node))
    if middle.dtype not in _WIDER.get(source.dtype, ()) or not source.device == middle.device == result.device:
        return None
    if source.dtype in FLOATS and result.dtype in INTEGERS:
        return None  # What a float out of range turns into depends on its width.
    if source.dtype == result.dtype:
        return first_input(inner)
    return editor.emit(aten._to_copy.default, first_input(inner), **{**node.kwargs, "dtype": result.dtype})


RULES = (
    multiply_by_unit,
    multiply_integer_by_zero,
    divide_by_one,
    add_zero,
    absorb_negation,
    cancel_involution,
    idempotent,
    abs_of_negation,
    boolean_identity,
    decided_where,
    negated_where,
    empty_mask,
    merge_casts,
)


def simplify_algebra(editor: Editor) -> None:
    editor.apply(RULES)
