"""Expressions for one element. Nodes compare by identity; the loop builder merges equal ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self, TypeAlias

import torch

from ..runtime.faults import Fault as Fault
from .dtypes import HALVES, computed_as
from .index import NO_AXES, Axis, Index, Lookup, atoms_of, axes_of, is_within
from .operators import OPERATORS, operator_on

if TYPE_CHECKING:
    from .tensor import Buffer

Operand: TypeAlias = "Scalar | float"
_ROUNDINGS = {torch.float16: "round_to_half", torch.bfloat16: "round_to_bfloat16"}


@dataclass(eq=False)
class Scalar:
    dtype: torch.dtype  # Never a half: those exist only in memory.
    operands: tuple[Scalar, ...] = ()
    indices: tuple[Index, ...] = ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return NO_AXES.union(*(operand.axes for operand in self.operands), *map(axes_of, self.indices))

    @property
    def inputs(self) -> list[Scalar]:
        """The operands, and the values that the indices look up."""
        lookups = (atom for index in self.indices for atom in atoms_of(index) if isinstance(atom, Lookup))
        return [*self.operands, *(lookup.value for lookup in lookups)]

    @property
    def attributes(self) -> tuple[object, ...]:
        """What tells two nodes of one class with equal operands and indices apart."""
        return ()

    def over(self, operands: tuple[Scalar, ...], indices: tuple[Index, ...]) -> Self:
        if operands == self.operands and indices == self.indices:
            return self
        result = copy.copy(self)
        result.operands, result.indices = operands, indices
        result.__dict__.pop("axes", None)
        return result

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Scalar:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Scalar:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __and__(self, other: Operand) -> Scalar:
        return apply("bitwise_and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("bitwise_or", self, other)

    def __invert__(self) -> Scalar:
        return apply("bitwise_not", self)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("ge", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a scalar has no truth value at compile time; use select()")


class Constant(Scalar):
    """A number that is part of the generated source."""

    def __init__(self, value: float, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.value = bool(value) if dtype == torch.bool else float(value) if dtype.is_floating_point else int(value)

    @property
    def attributes(self) -> tuple[object, ...]:
        return (repr(self.value),)  # Tells 0.0 from -0.0, and NaN equals itself.


class Literal(Scalar):
    """A float from the user's program. It is a kernel argument, so another value needs no new build."""

    def __init__(self, value: float) -> None:
        super().__init__(torch.float64)
        self.value = value

    @property
    def attributes(self) -> tuple[object, ...]:
        return (id(self),)  # Merging literals that happen to be equal would change the source.


class Position(Scalar):
    """The value of an index."""

    def __init__(self, index: Index, dtype: torch.dtype = torch.int64) -> None:
        super().__init__(dtype, indices=(index,))


class Within(Scalar):
    """Whether 0 <= index < extent."""

    def __init__(self, index: Index, extent: Index) -> None:
        super().__init__(torch.bool, indices=(index, extent))


class Access(Scalar):
    """An element of a buffer. Where the mask is false, nothing is touched and the value is unspecified."""

    def __init__(self, buffer: Buffer, indices: tuple[Index, ...], mask: Scalar | None = None) -> None:
        super().__init__(computed_as(buffer.dtype), () if mask is None else (mask,), indices)
        self.buffer = buffer

    @property
    def mask(self) -> Scalar | None:
        return self.operands[0] if self.operands else None

    @property
    def attributes(self) -> tuple[object, ...]:
        return (self.buffer,)


class Read(Access):
    """By one index for each dimension, before buffers have a layout."""


class Load(Access):
    """By offset."""

    @property
    def offset(self) -> Index:
        return self.indices[0]


class Apply(Scalar):
    def __init__(self, operator: str, operands: tuple[Scalar, ...], dtype: torch.dtype) -> None:
        super().__init__(dtype, operands)
        self.operator = operator

    @property
    def attributes(self) -> tuple[object, ...]:
        return (self.operator,)


class Checked(Scalar):
    """A value, with a fault reported wherever `valid` is false."""

    def __init__(self, value: Scalar, valid: Scalar, fault: Fault) -> None:
        super().__init__(value.dtype, (value, valid))
        self.fault = fault

    @property
    def attributes(self) -> tuple[object, ...]:
        return (self.fault,)


class Uniform(Scalar):
    """The random number in [0, 1) at one position of the stream that a seed names."""

    def __init__(self, seed: Scalar, position: Index) -> None:
        super().__init__(torch.float32, (seed,), (position,))


def _typed(operands: tuple[Operand, ...]) -> tuple[Scalar, ...]:
    """Gives plain numbers the type of the other operands."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Scalar)}
    if len(dtypes) != 1:
        raise TypeError(f"operands must have one type, not {dtypes}")
    [dtype] = dtypes
    return tuple(operand if isinstance(operand, Scalar) else Constant(operand, dtype) for operand in operands)


def apply(operator: str, *operands: Operand) -> Scalar:
    typed = _typed(operands)
    dtype = typed[0].dtype
    operator = operator_on(operator, dtype)
    if dtype == torch.bool and operator in ("lt", "le", "gt", "ge"):
        typed = tuple(cast(operand, torch.int32) for operand in typed)
    return Apply(operator, typed, torch.bool if OPERATORS[operator].is_predicate else dtype)


def select(condition: Scalar, if_true: Operand, if_false: Operand) -> Scalar:
    chosen = _typed((if_true, if_false))
    if isinstance(condition, Constant):
        return chosen[0] if condition.value else chosen[1]
    return Apply("select", (condition, *chosen), chosen[0].dtype)


def cast(value: Scalar, dtype: torch.dtype) -> Scalar:
    """Converts as `Tensor.to` does. A half is rounded and then held in float32."""
    if dtype in HALVES:
        if isinstance(value, Access) and value.buffer.dtype == dtype:
            return value
        source = value.operands[0] if isinstance(value, Apply) and value.operator == "cast" else value
        if source.dtype.itemsize == 1 and value.dtype in (source.dtype, torch.float32):  # Halves hold bytes exactly.
            return cast(value, torch.float32)
        return apply(_ROUNDINGS[dtype], cast(value, torch.float32))
    if value.dtype == dtype:
        return value
    return apply("ne", value, 0) if dtype == torch.bool else Apply("cast", (value,), dtype)


def within(index: Index, extent: Index) -> Scalar:
    if isinstance(index, int) and isinstance(extent, int):
        return Constant(0 <= index < extent, torch.bool)
    return Constant(True, torch.bool) if is_within(index, extent) else Within(index, extent)


def both(left: Scalar | None, right: Scalar | None) -> Scalar | None:
    """The conjunction of two masks, where None is true."""
    masks = [mask for mask in (left, right) if mask is not None and not (isinstance(mask, Constant) and mask.value)]
    return masks[0] & masks[1] if len(masks) == 2 else masks[0] if masks else None


def summands(value: Scalar, stored_as: torch.dtype) -> tuple[Scalar, ...]:
    """The two terms of a sum, or else the value, without the rounding that storing it will do anyway."""
    while isinstance(value, Apply) and value.operator == _ROUNDINGS.get(stored_as):
        [value] = value.operands
    return value.operands if isinstance(value, Apply) and value.operator == "add" else (value,)


def walk(root: Scalar) -> Iterator[Scalar]:
    """Each node once, inputs first."""
    seen: set[Scalar] = set()

    def visit(node: Scalar) -> Iterator[Scalar]:
        seen.add(node)
        for operand in node.inputs:
            if operand not in seen:
                yield from visit(operand)
        yield node

    return visit(root)


Rewrite: TypeAlias = Callable[[Scalar], Scalar]
