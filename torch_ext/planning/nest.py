"""A stage once everything it reads has a layout: one loop nest, in its final order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from ..ir.contraction import Contraction
from ..ir.index import (
    Axis,
    Index,
    Operation,
    atoms_of,
    axes_of,
    divide_exactly,
    dot,
    hint,
    is_size,
    is_within,
    product,
    stride_of,
    substitute,
)
from ..ir.patterns import PERIOD, within_one_vector
from ..ir.rewriting import Rewriter
from ..ir.scalar import Load, Scalar, walk
from ..ir.tensor import Buffer, Mode, Origin, dense_strides, unflatten
from .cost import element_cost


class Footprint(NamedTuple):
    """A nest's indices alone, which is all that fusion and loop building reason about."""

    store: Index
    loads: tuple[tuple[Buffer, Index], ...]
    others: tuple[Index, ...]

    def bind(self, values: Mapping[Axis, Index]) -> Footprint:
        def bound(index: Index) -> Index:
            return index if axes_of(index).isdisjoint(values) else substitute(index, values)

        loads = tuple((buffer, bound(offset)) for buffer, offset in self.loads)
        return Footprint(bound(self.store), loads, tuple(map(bound, self.others)))

    @property
    def addresses(self) -> list[Index]:
        return [self.store, *(offset for _, offset in self.loads)]

    @property
    def indices(self) -> list[Index]:
        return [*self.addresses, *self.others]


@dataclass(eq=False)
class Nest:
    """`buffer[offset] = value`, with axes listed from the outermost in. The other fields are the stage's."""

    buffer: Buffer
    offset: Index
    value: Scalar
    axes: tuple[Axis, ...]
    origin: Origin
    inner: tuple[Axis, ...] = ()
    mode: Mode = Mode.STORE
    combine: str = ""
    overwrites: bool = False
    contraction: Contraction | None = None
    inlined: tuple[Origin, ...] = ()
    chunks: tuple[Index, int] | None = None  # Where the first axis numbers chunks: all terms, and those to a chunk.

    @cached_property
    def nodes(self) -> list[Scalar]:
        return list(walk(Scalar(torch.bool, (self.value,), (self.offset,))))[:-1]

    @cached_property
    def loads(self) -> list[Load]:
        return [node for node in self.nodes if isinstance(node, Load)]

    @cached_property
    def footprint(self) -> Footprint:
        others = [index for node in self.nodes if not isinstance(node, Load) for index in node.indices]
        others += [axis.extent for axis in self.inner]
        loads = tuple(dict.fromkeys((load.buffer, load.offset) for load in self.loads))
        return Footprint(self.offset, loads, tuple(index for index in others if not is_size(index)))

    @cached_property
    def position(self) -> Axis:
        """One axis over all the points of `axes`. Nests are compared through it, so reshapes do not part them."""
        return Axis(product(axis.extent for axis in self.axes))

    @cached_property
    def flat(self) -> Footprint:
        return self.footprint.bind(spread(self.position, self.axes))

    @cached_property
    def work(self) -> Index:
        points = self.position.extent * product(upper_extent(axis) for axis in self.inner)
        return points * round(element_cost(self.nodes, hint(points)) + self.buffer.dtype.itemsize * (not self.inner))

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (*self.inlined, self.origin)

    @property
    def writes_input(self) -> bool:
        return self.buffer.tensor is not None and not self.buffer.stages

    @property
    def is_sequential(self) -> bool:
        """Scatters and scans write as their inner axes run, so they keep a kernel to themselves."""
        return self.overwrites or self.mode is Mode.SCAN

    def rewritten(self, values: Mapping[Axis, Index], **changes: object) -> Nest:
        rewriter = Rewriter(values)
        return replace(self, value=rewriter.scalar(self.value), offset=rewriter.index(self.offset), **changes)  # type: ignore[arg-type]


def upper_extent(axis: Axis) -> Index:
    """The extent, or its first value where it depends on outer axes."""
    return substitute(axis.extent, dict.fromkeys(axes_of(axis.extent), 0))


def spread(position: Index, axes: Sequence[Axis]) -> dict[Axis, Index]:
    """The values that a nest of axes has at a flat position."""
    return dict(zip(axes, unflatten(position, [axis.extent for axis in axes])))


def refine(position: Axis, indices: Iterable[Index], addresses: Sequence[Index] = ()) -> tuple[tuple[Axis, ...], Index]:
    """The fewest nested axes over `position` that free the indices of divisions, and the position that they make.

    A loop of 2 or 4 is too short for vectors, so its division stays if shuffles can serve the given `addresses`.
    """
    divisors = dict.fromkeys(
        atom.right
        for index in indices
        for atom in atoms_of(index)
        if isinstance(atom, Operation) and atom.kind == "//" and stride_of(atom.left, position) == 1
    )
    extents: list[Index] = []
    remaining = position.extent
    for divisor in sorted(divisors, key=hint, reverse=True):
        if addresses and divisor in (2, PERIOD) and _is_served_by_shuffles(position, extents, remaining, addresses):
            break
        if (count := divide_exactly(remaining, divisor)) is not None and count != 1:
            extents.append(count)
            remaining = divisor
    if not extents:
        return (position,), position
    axes = tuple(Axis(extent) for extent in (*extents, remaining))
    return axes, dot(axes, dense_strides([axis.extent for axis in axes]))


def _is_served_by_shuffles(position: Axis, outer: Sequence[Index], extent: Index, indices: Sequence[Index]) -> bool:
    axes = [Axis(each) for each in (*outer, extent)]
    values = {position: dot(axes, dense_strides([*outer, extent]))}
    bound = (substitute(index, values) for index in indices)
    uneven = (index for index in bound if stride_of(index, axes[-1]) is None)
    return hint(extent) > PERIOD and all(within_one_vector(index, axes[-1], PERIOD) for index in uneven)


def stays_in_row(load: Index, store: Index, row: Axis) -> bool:
    """Whether each value of `row` loads only what that same value stores."""
    if load == store and axes_of(store) == {row}:
        return True
    stride = stride_of(store, row)
    if stride is None or stride != stride_of(load, row) or not is_size(stride):
        return False
    return all(is_within(offset - row * stride, stride) for offset in (load, store))
