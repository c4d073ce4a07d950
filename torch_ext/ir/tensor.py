"""Buffers, the stages that fill them, and the lazy tensors that read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, TypeAlias

import torch

from .index import Axis, Index, product
from .scalar import Access, Checked, Read, Scalar, walk

if TYPE_CHECKING:
    from .contraction import Contraction

Shape: TypeAlias = tuple[Index, ...]
Indices: TypeAlias = Sequence[Index]
CHANNELS_LAST = (0, 2, 3, 1)  # As an order of dimensions.


class Mode(Enum):
    """What a stage does with its values along its inner axes, which run in order."""

    STORE = "store"  # The last write to an element wins.
    REDUCE = "reduce"  # Combines them, and stores the result once.
    SCAN = "scan"  # Stores each running result.
    ACCUMULATE = "accumulate"  # Combines each with what the buffer holds.


@dataclass(eq=False)
class Stage:
    """`buffer[indices] = value` over a domain. Different points of `axes` write different elements."""

    axes: tuple[Axis, ...]
    indices: tuple[Index, ...]
    value: Scalar
    inner: tuple[Axis, ...] = ()
    mode: Mode = Mode.STORE
    combine: str = ""  # The operator, for every mode but STORE.
    overwrites: bool = False  # It follows the buffer's earlier stages instead of filling a part of its own.
    shares_reads: bool = False  # It will join the loop of another stage, which reads the same buffers.

    def nodes(self) -> list[Scalar]:
        """The value's nodes, and those that the indices look up."""
        return list(walk(Scalar(torch.bool, (self.value,), self.indices)))[:-1]


@dataclass(frozen=True)
class Origin:
    """The graph node that a buffer or call came from."""

    node: str = ""
    operator: str = ""
    line: str | None = None
    weights_only: bool = False


@dataclass(eq=False)
class Buffer:
    """A tensor's elements. One with no stage is an input or the result of a call."""

    shape: Shape
    dtype: torch.dtype
    stages: list[Stage] = field(default_factory=list)
    contraction: Contraction | None = None  # The routine that feeds the only stage.
    beside: Buffer | None = None  # For a routine's side result: its main result.
    strides: Shape | None = None  # Chosen by the planner, unless something outside generated code fixes them.
    tensor: str | None = None  # Its name as a real tensor. Without one it lives in the arena, or nowhere.
    must_store: bool = False
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    origin: Origin = Origin()

    @property
    def elements(self) -> Index:
        return product(self.shape)

    @property
    def may_fault(self) -> bool:
        return any(isinstance(stage.value, Checked) for stage in self.stages)

    def sources(self) -> Iterator[Buffer]:
        if self.beside:
            yield self.beside
        problem = self.contraction
        for stage in filter(
            None, (*self.stages, *((*problem.operands.values(), problem.score_mod) if problem else ()))
        ):
            yield from (node.buffer for node in stage.nodes() if isinstance(node, Access) and node.buffer is not self)

    def read(self) -> Tensor:
        return Tensor(self.shape, self.dtype, lambda indices: Read(self, tuple(indices)), self)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A function from indices to an element. A view is only a change of that function."""

    shape: Shape
    dtype: torch.dtype
    at: Callable[[Indices], Scalar]
    whole: Buffer | None = None  # The buffer that it reads, if it reads all of it as it is.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def elements(self) -> Index:
        return product(self.shape)


def domain(shape: Indices) -> tuple[tuple[Axis, ...], tuple[Index, ...]]:
    """Fresh axes over a shape, and the indices that they make. A dimension of size 1 needs no axis."""
    indices = tuple(0 if size == 1 else Axis(size) for size in shape)
    return tuple(index for index in indices if isinstance(index, Axis)), indices


def stage_of(tensor: Tensor) -> Stage:
    axes, indices = domain(tensor.shape)
    return Stage(axes, indices, tensor.at(indices))


def dense_strides(shape: Indices, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the dimensions from the outermost in."""
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def unflatten(position: Index, shape: Indices) -> list[Index]:
    """The indices of the element at a row-major position."""
    quotients = [position // stride for stride in dense_strides(shape)]
    return [q - outer * size for q, outer, size in zip(quotients, [0, *quotients], shape)]
