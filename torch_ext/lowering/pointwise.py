"""Registers a function of elements as a lowering, with eager's broadcasting and type promotion."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..ir.dtypes import computed_as
from ..ir.index import Expression
from ..ir.scalar import Scalar, apply, cast
from ..ir.tensor import Indices, Tensor
from .building import broadcast, converted, generate, number
from .registry import Function, Result, Table

_MASKS = ("condition", "mask")


def unary(operator: str) -> Callable[[Scalar], Scalar]:
    return lambda x: apply(operator, x)


def binary(operator: str) -> Callable[[Scalar, Scalar], Scalar]:
    return lambda x, other: apply(operator, x, other)


def common_dtype(*operands: Any) -> torch.dtype:
    """The type that eager compares two operands in."""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, Tensor):
            return torch.empty((1,) * min(operand.rank, 1), dtype=operand.dtype, device="meta")
        return 1 if isinstance(operand, Expression) else operand

    left, right = map(stand_in, operands if len(operands) == 2 else operands * 2)
    return torch.result_type(left, right)


def map_elements(function: Callable[..., Scalar], out: Result, dtype: torch.dtype, arguments: dict[str, Any]) -> Tensor:
    """Tensors and numbers reach `function` as scalars of one type. Masks, flags and names reach it as they are."""

    def reader(name: str, value: Any) -> Callable[[Indices], Any]:
        if isinstance(value, Tensor):
            # Beside half precision, a rank-0 operand keeps its range, as a Python number does.
            operand = value if name in _MASKS else converted(value, dtype if value.rank else computed_as(dtype))
            return broadcast(operand, out.shape).at
        is_flag = isinstance(value, bool) and name not in ("x", "other", "value", "alpha", "min", "max")
        if value is None or isinstance(value, str) or is_flag:
            return lambda _: value
        element = number(value, dtype)
        return lambda _: element

    readers = {name: reader(name, value) for name, value in arguments.items()}
    return generate(out.shape, lambda at: function(**{name: read(at) for name, read in readers.items()}))


class PointwiseTable(Table):
    def pointwise(self, *operators: Any) -> Callable[[Function], Function]:
        """The operands are converted to the result's type."""

        def register(function: Function) -> Function:
            def lower(out: Result, **arguments: Any) -> Tensor:
                return map_elements(function, out, out.dtype, arguments)

            self.add(operators, lower, like=function)
            return function

        return register

    def predicate(self, *operators: Any) -> Callable[[Function], Function]:
        """The operands are converted to their common type, and rounded to it: the answer depends on every bit."""

        def register(function: Function) -> Function:
            def lower(out: Result, **arguments: Any) -> Tensor:
                dtype = common_dtype(*arguments.values())
                return map_elements(rounding_operands(function, dtype), out, dtype, arguments)

            self.add(operators, lower, like=function)
            return function

        return register


def rounding_operands(function: Callable[..., Scalar], dtype: torch.dtype) -> Callable[..., Scalar]:
    if computed_as(dtype) == dtype:
        return function

    @functools.wraps(function)
    def rounded(**operands: Scalar) -> Scalar:
        return function(**{name: cast(operand, dtype) for name, operand in operands.items()})

    return rounded
