"""A Triton kernel as plain data: its source, and what choosing its launch sizes takes.

Its arguments are pointers, then sizes `s0`, `s1`, ..., then floats, then one block size for each dimension.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch

from ..sizes import SizeText

# Programs divide a grid's dimension, a program steps through a loop's, and one block holds a whole one.
Kind: TypeAlias = Literal["grid", "loop", "whole"]


@dataclass(frozen=True)
class Dimension:
    kind: Kind
    extent: SizeText  # For a whole one the most that it can be, and for a ragged loop a typical value.
    parent: int | None  # The one that encloses it.
    is_contiguous: bool  # Much of the kernel's memory traffic runs along it.


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    pointers: list[torch.dtype]
    hints: list[int]  # Of the sizes.
    floats: int
    dimensions: list[Dimension]
    reach: SizeText  # No index is larger in magnitude.
    is_repeatable: bool  # Running it twice does no harm, so it can be timed where it stands.
    batches: SizeText | None = None  # For a matrix product, whose dimensions are rows, columns and depth.
    is_split: bool = False  # It multiplies float32 in pieces.
    takes_single_rows: bool = False  # Its tiles may be one row tall.
    shapes: list["Shape"] = field(default_factory=list)  # All that attention, which has batches too, may start with.


@dataclass(frozen=True)
class View:
    """Of one of a kernel's pointers, in elements."""

    pointer: int
    start: SizeText
    shape: list[SizeText]
    strides: list[SizeText]


@dataclass(frozen=True)
class Product:
    """Two ways to run a product and its epilogue: a library and perhaps `finish`, or perhaps `pack` and then `fused`.

    Before the product's pointers, `finish` takes the library's result, and `pack` and its `fused` the packed operand.
    """

    pointers: list[torch.dtype]
    routine: str  # The function of `torch` that multiplies.
    operands: list[View]
    settings: list[list[SizeText]]  # A convolution's stride, padding and dilation.
    result: View | None  # Where the library writes, if there is no `finish`.
    finish: Function | None
    pack: Function | None
    packed: SizeText  # Elements.
    fused: Function | None


GpuKernel: TypeAlias = Function | Product


@dataclass(frozen=True)
class Shape:
    """How a function is launched."""

    blocks: tuple[int, ...]
    warps: int
    stages: int = 1


@dataclass(frozen=True)
class Variant:
    """All that a function is compiled for."""

    shape: Shape
    is_wide: bool  # Indices have 64 bits.
    multiples: tuple[bool, ...]  # Which pointers and sizes are multiples of 16.
    allows_tf32: bool = False  # In attention.
