"""From torch's symbolic integers to index expressions."""

import functools
from collections.abc import Container, Sequence
from typing import Any

import sympy
import torch

from ..ir.dtypes import SUPPORTED, name_of
from ..ir.index import Index, Symbol, at_most, maximum, minimum, product, total
from ..ir.program import Binding
from ..torch_compat import expression_of, is_plain_tensor, symbol_facts
from .registry import Result, Unsupported


class Sizes:
    """Knows the symbols that a graph's inputs give values to."""

    def __init__(self, may_be_one: Container[str] = ()) -> None:
        """Tracing takes every symbol for 2 or more. An exported program's may be 1 all the same."""
        self.may_be_one = may_be_one
        self.bindings: dict[Symbol, Binding] = {}
        self._known: dict[sympy.Expr, Index] = {}

    def bind(self, value: Any, where: Binding) -> None:
        if isinstance(value, torch.SymInt) and (size := expression_of(value)).is_Symbol and size not in self._known:
            hint, least = symbol_facts(value)
            if hint is not None:  # A size that depends on data may be 0 or 1 with no guard, so ATen handles it.
                least = 1 if size.name in self.may_be_one else least
                symbol = self._known[size] = Symbol(size.name, hint, least)
                self.bindings[symbol] = where

    def index(self, value: int | torch.SymInt) -> Index:
        return self._convert(expression_of(value)) if isinstance(value, torch.SymInt) else value

    def shape(self, values: Sequence[int | torch.SymInt]) -> tuple[Index, ...]:
        return tuple(map(self.index, values))

    def strides(self, tensor: torch.Tensor) -> tuple[Index, ...]:
        """Torch multiplies by `max(1, size)`, which differs from the size only where there is no element to find."""

        def simplified(stride: torch.SymInt) -> sympy.Expr:
            return expression_of(stride).replace(
                lambda part: type(part).__name__ == "Max" and len(part.args) == 2 and 1 in part.args,
                lambda part: part.args[0] * part.args[1],
            )

        return tuple(each if isinstance(each, int) else self._convert(simplified(each)) for each in tensor.stride())

    def describe(self, value: Any) -> Result:
        if not is_plain_tensor(value):
            raise Unsupported("it involves a value that is not a plain dense tensor")
        if value.dtype not in SUPPORTED:
            raise Unsupported(f"it involves a tensor of type {name_of(value.dtype)}")
        self.strides(value)  # Raises if they cannot be expressed.
        return Result(self.shape(value.shape), value.dtype)

    def _convert(self, expression: sympy.Expr) -> Index:
        if expression not in self._known:
            self._known[expression] = self._translate(expression)
        return self._known[expression]

    def _translate(self, expression: sympy.Expr) -> Index:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            raise Unsupported("a size depends on data")
        match type(expression).__name__, [self._convert(argument) for argument in expression.args]:
            case "Add", terms:
                return total(terms)
            case "Mul", factors:
                return product(factors)
            case "Pow" | "PowByNatural", [base, int(exponent)] if exponent >= 0:
                return product([base] * exponent)
            case "FloorDiv" | "CleanDiv", [numerator, divisor] if at_most(1, divisor):
                return numerator // divisor
            case "Mod" | "PythonMod", [numerator, divisor] if at_most(1, divisor):
                return numerator % divisor
            case "Max", arguments:
                return functools.reduce(maximum, arguments)
            case "Min", arguments:
                return functools.reduce(minimum, arguments)
        raise Unsupported(f"the size {expression} is not integer arithmetic")
