"""A kernel is a tree of loops over single-assignment values.

A loop marked `lanes` runs on blocks of its axis, with the last block masked. The target picks the block's width.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias

import torch

from ..ir.contraction import Contraction
from ..ir.index import Axis, Index
from ..ir.scalar import Checked, Load, Scalar
from ..ir.tensor import Buffer, Origin
from ..planning.operands import Operands


class Accumulator(Scalar):
    """Inside the loop that owns it, the running result; after that loop, the total."""

    def __init__(self, combine: str, dtype: torch.dtype, enclosing: Sequence[Axis]) -> None:
        super().__init__(dtype, indices=tuple(enclosing))
        self.combine = combine


class Span(Enum):
    """Which part of its axis a loop covers."""

    WHOLE = "for"
    PARALLEL = "parallel for"  # Workers divide the points of these loops, which enclose all others, between them.
    TILE = "tile for"  # The part that a routine has just finished.


@dataclass(eq=False)
class Let:
    value: Scalar


@dataclass(eq=False)
class Update:
    accumulator: Accumulator
    value: Scalar


@dataclass(eq=False)
class Store:
    """Converts the value to the buffer's type, after combining it with the old element if there is a `combine`."""

    buffer: Buffer
    offset: Index
    value: Scalar
    combine: str = ""
    may_collide: bool = False


@dataclass(eq=False)
class Loop:
    axis: Axis
    body: list[Statement] = field(default_factory=list)
    span: Span = Span.WHOLE
    lanes: bool = False
    accumulators: list[Accumulator] = field(default_factory=list)  # They start afresh each time the loop does.


Statement: TypeAlias = Let | Update | Store | Loop


@dataclass(eq=False)
class Routine:
    """The kernel's body is this contraction's epilogue."""

    contraction: Contraction
    operands: Operands
    tile: tuple[Index, ...]  # The body's batch, row and column.
    scores: Buffer | None = None  # It stands for the tile itself, where the body writes to that.


@dataclass(eq=False)
class Kernel:
    body: list[Statement]
    origins: list[Origin]
    work: Index  # By the cost model.
    line: str | None  # The user's line to blame for a fault.
    overwrites: bool  # It replaces elements that earlier kernels wrote, or read under another name.
    device: torch.device
    routine: Routine | None = None
    locals: dict[Buffer, Index] = field(default_factory=dict)  # Each worker has this many elements to itself.
    writes_input: bool = False
    # The routine runs it on what it is about to multiply: a few rows' sparse entries, or a tile of attention's scores.
    prologue: Kernel | None = None

    @property
    def is_outer_product(self) -> bool:
        return bool(self.prologue and self.routine and not self.routine.contraction.score_mod)

    @property
    def routine_name(self) -> str | None:
        return "outer_product" if self.is_outer_product else self.routine.contraction.routine if self.routine else None

    @property
    def may_fault(self) -> bool:
        body = [*(self.prologue.body if self.prologue else ()), *self.body]
        return any(isinstance(s, Let) and isinstance(s.value, Checked) for s in flatten(body))

    @property
    def is_parallel(self) -> bool:
        return self.routine is not None or any(isinstance(s, Loop) and s.span is Span.PARALLEL for s in self.body)

    @property
    def loaded(self) -> list[Buffer]:
        return [s.value.buffer for s in flatten(self.body) if isinstance(s, Let) and isinstance(s.value, Load)]

    @property
    def reads(self) -> list[Buffer]:
        operands = [operand.buffer for operand in self.routine.operands.values()] if self.routine else []
        if self.prologue:
            operands = self.prologue.reads + [buffer for buffer in operands if buffer not in self.prologue.writes]
        return [buffer for buffer in dict.fromkeys(operands + self.loaded) if buffer not in self.locals]

    @property
    def writes(self) -> list[Buffer]:
        stores = [statement.buffer for statement in flatten(self.body) if isinstance(statement, Store)]
        sides = self.routine.contraction.side_results if self.routine else []
        first = self.prologue.writes if self.prologue else []
        return [buffer for buffer in dict.fromkeys(first + stores + sides) if buffer not in self.locals]


def flatten(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from flatten(statement.body)


def accesses_in(body: Sequence[Statement]) -> Iterator[Load | Store]:
    for statement in flatten(body):
        if isinstance(access := statement.value if isinstance(statement, Let) else statement, Load | Store):
            yield access


def used_by(statement: Statement) -> list[Scalar]:
    """The values that a statement itself needs."""
    match statement:
        case Let():
            return statement.value.inputs
        case Update():
            return [statement.value]
        case Store():
            return Scalar(torch.bool, (statement.value,), (statement.offset,)).inputs
        case Loop():
            return Scalar(torch.bool, (), (statement.axis.extent,)).inputs
