"""The two kinds of kernel, and the conditions under which one more nest may join each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ..ir.contraction import Contraction
from ..ir.index import Axis, Index, divide_exactly, hint, is_size, minimum, stride_of, substitute, total
from ..ir.tensor import Buffer, dense_strides, unflatten
from ..targets import Target
from ..units import CACHE_BYTES
from . import cost
from .nest import Footprint, Nest, refine, spread, stays_in_row
from .operands import Operands

MAX_NESTS = 48  # Bounds the time that one kernel takes to plan and to build.
_MAX_WITH_LOOKUPS = 320  # A ranking model has dozens of fields, each a few short nests.


@dataclass(eq=False)
class Group:
    nests: list[Nest]

    @property
    def device(self) -> torch.device:
        return self.nests[0].buffer.device

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for nest in self.nests for buffer, _ in nest.footprint.loads]

    @property
    def writes(self) -> list[Buffer]:
        return [nest.buffer for nest in self.nests]

    @property
    def work(self) -> Index:
        return total(nest.work for nest in self.nests)

    def admit(self, nest: Nest, target: Target) -> bool:
        """Takes the nest in if that is safe and pays."""
        raise NotImplementedError


def conflicts(earlier: Nest, before: Footprint, later: Nest, after: Footprint) -> Iterator[tuple[Index, Index]]:
    """The (load, store) offsets at which two nests meet in one buffer."""
    yield from ((offset, before.store) for buffer, offset in after.loads if buffer is earlier.buffer)
    yield from ((offset, after.store) for buffer, offset in before.loads if buffer is later.buffer)


@dataclass(eq=False)
class RowGroup(Group):
    """Nests cut into the same number of rows, where no row needs another's results.

    A thread runs all the nests for one row while it is in cache. With one element to a row, that is an elementwise
    kernel; with a reduction for each row, a softmax or a norm; with several over one read, a multi-aggregate.
    """

    rows: Index
    chunks: tuple[Index, int] | None = None  # So many finer rows, taken so many at a time; the last has fewer.

    def cut(self, nest: Nest, row: Axis, chunks: tuple[Index, int] | None) -> tuple[Index, Axis | None] | None:
        """The nest's position as a row and an axis within it, if it can be cut so."""
        points = nest.position.extent
        if chunks and nest.chunks != chunks and (width := divide_exactly(points, chunks[0])) is not None:
            part = Axis(minimum(chunks[0] - row * chunks[1], chunks[1]) * width)
            return row * chunks[1] * width + part, part
        if (length := divide_exactly(points, row.extent)) is not None:
            within = None if length == 1 else Axis(length)
            return row * length + (within or 0), within
        return None

    @property
    def looks_up(self) -> bool:
        return any(nest.buffer.may_fault for nest in self.nests)

    def admit(self, nest: Nest, target: Target, must_share: bool = True) -> bool:
        if self.nests[0].is_sequential:
            return False
        if len(self.nests) >= MAX_NESTS and (len(self.nests) >= _MAX_WITH_LOOKUPS or not self.looks_up):
            return False
        work, added = hint(self.work), hint(nest.work)
        apart = cost.duration(work, hint(self.rows), target) + cost.duration(added, hint(nest.position.extent), target)
        for rows, chunks in self.candidates(nest):
            saved = self.bytes_saved(nest, Axis(rows), chunks, must_share)
            if saved is not None:
                if cost.duration(work + added, hint(rows), target) > apart + target.launch + saved / target.workers:
                    return False
                self.nests.append(nest)
                self.rows, self.chunks = rows, chunks
                return True
        return False

    def candidates(self, nest: Nest) -> Iterator[tuple[Index, tuple[Index, int] | None]]:
        """Row counts that keep the members' rows whole, the largest first."""
        if self.chunks:
            yield self.rows, self.chunks
            return
        if nest.chunks and divide_exactly(*nest.chunks) is None and divide_exactly(self.rows, nest.chunks[0]):
            if all(member.chunks != nest.chunks for member in self.nests):
                yield nest.axes[0].extent, nest.chunks
            return
        counts: dict[Index, None] = {self.rows: None, 1: None}
        for member in (nest, *self.nests):
            count: Index = 1
            for axis in member.axes:
                count *= axis.extent
                counts[count] = None
        for count in sorted(counts, key=hint, reverse=True):
            if all(divide_exactly(points, count) is not None for points in (self.rows, nest.position.extent)):
                yield count, None

    def bytes_saved(self, nest: Nest, row: Axis, chunks: tuple[Index, int] | None, must_share: bool) -> int | None:
        """What the nest finds in cache under this cut. None if the cut is unsafe, or must share and does not."""

        def footprint(member: Nest) -> Footprint | None:
            cut = self.cut(member, row, chunks)
            return None if cut is None else member.flat.bind({member.position: cut[0]})

        mine = footprint(nest)
        if mine is None:
            return None
        touched = {nest.buffer, *(buffer for buffer, _ in mine.loads)}
        shared: set[Buffer] = set()
        for member in self.nests:
            if member.buffer not in touched and touched.isdisjoint(buffer for buffer, _ in member.footprint.loads):
                continue
            if (theirs := footprint(member)) is None:
                return None
            if row.extent != 1 and not all(stays_in_row(*pair, row) for pair in conflicts(member, theirs, nest, mine)):
                return None
            for buffer, offset in mine.loads:
                is_read_too = any(b is buffer and _alike(offset, o, row) for b, o in theirs.loads)
                # One number in common, such as a learning rate, is no reason to build a longer kernel.
                if buffer is member.buffer or (is_read_too and buffer.elements != 1):
                    shared.add(buffer)
            if member.buffer is nest.buffer:
                shared.add(nest.buffer)
        if must_share and not shared:
            return None
        size = sum(hint(buffer.elements) * buffer.dtype.itemsize for buffer in shared)
        return size if size <= CACHE_BYTES * hint(row.extent) else 0


def _alike(first: Index, second: Index, row: Axis) -> bool:
    """Whether two loads walk the rows together."""
    stride = stride_of(first, row)
    return row.extent == 1 or first == second or (stride not in (None, 0) and stride == stride_of(second, row))


@dataclass(eq=False)
class RoutineGroup(Group):
    """A contraction, then elementwise nests that finish each tile of its result while that is in cache."""

    contraction: Contraction
    operands: Operands
    score_mod: Nest | None = None
    positions: dict[Nest, Index] = field(default_factory=dict)  # Where each later nest is, by the first one's axes.

    @property
    def reads(self) -> list[Buffer]:
        captured = self.score_mod.loads if self.score_mod else ()
        return [*(each.buffer for each in (*self.operands.values(), *captured)), *super().reads]

    @property
    def writes(self) -> list[Buffer]:
        return [*super().writes, *self.contraction.side_results]

    @property
    def work(self) -> Index:
        moved = total(operand.buffer.elements * operand.buffer.dtype.itemsize for operand in self.operands.values())
        return self.contraction.work + moved + super().work

    def store_of(self, member: Nest) -> Index:
        position = self.positions.get(member)
        return member.offset if position is None else substitute(member.flat.store, {member.position: position})

    def admit(self, nest: Nest, target: Target) -> bool:
        first = self.nests[0]
        if nest.inner or nest.position.extent != first.position.extent:
            return False
        if len(self.nests) >= MAX_NESTS or nest.buffer in self.reads:
            return False
        meetings = [
            (offset, member) for buffer, offset in nest.flat.loads for member in self.nests if member.buffer is buffer
        ]
        if not meetings or any(buffer in self.contraction.side_results for buffer, _ in nest.flat.loads):
            return False
        offset, member = meetings[0]
        position = _position_reading(nest.position, offset, self.store_of(member))
        if position is None or member.buffer.elements != nest.position.extent:
            return False
        if any(substitute(offset, {nest.position: position}) != self.store_of(member) for offset, member in meetings):
            return False
        column = first.value.indices[-1]
        if isinstance(column, Axis):  # A tile is finished a row at a time, in whole vectors.
            bound = nest.flat.bind({nest.position: position})
            if stride_of(bound.store, column) != 1 or any(stride_of(o, column) not in (0, 1) for _, o in bound.loads):
                return False
        self.nests.append(nest)
        self.positions[nest] = position
        return True

    def axis_values(self, nest: Nest) -> dict[Axis, Index]:
        return spread(self.positions[nest], nest.axes) if nest in self.positions else {}


def _position_reading(position: Axis, offset: Index, wanted: Index) -> Index | None:
    """Solves `offset == wanted` for the position, where the offset is a permutation of a dense block."""
    axes, refined = refine(position, [offset])
    offset = substitute(offset, {position: refined})
    strides = {axis: stride for axis in axes if (stride := stride_of(offset, axis)) is not None and is_size(stride)}
    order = sorted(strides, key=lambda axis: hint(strides[axis]), reverse=True)
    extents = [axis.extent for axis in order]
    if position.extent == 1:
        return 0
    if len(order) != len(axes) or tuple(strides[axis] for axis in order) != dense_strides(extents):
        return None
    return substitute(refined, dict(zip(order, unflatten(wanted, extents))))
