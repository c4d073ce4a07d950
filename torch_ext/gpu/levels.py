"""Gives the loops of a kernel the dimensions of a Triton block.

A nest of loops with nothing between them is one level, and runs over its points in row-major order.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..ir.index import Axis, Index, Lookup, atoms_of, axes_of, bound, hint, is_size, maximum, product
from ..loops.ir import Accumulator, Let, Loop, Span, Statement, Store, Update, accesses_in
from ..planning.layout import typical_stride
from ..planning.nest import upper_extent
from ..runtime.gpu.records import Kind
from ..runtime.gpu.shapes import COALESCED, power_of_two

_WHOLE_ROW, _WHOLE_OTHER = 4096, 16  # The longest that one block holds: along memory, and across it.
_WHOLE_ELEMENTS = 8192  # Of nested ones together.
_STEPS = 4  # Over which a stride is measured, since an index may be divided.
_SHORTEST_SIDE = 8  # Of a tile that turns an operand.


@dataclass(eq=False)
class Block:
    """A dimension of the block. Passes over a row that it holds whole share one, and so share their registers."""

    kind: Kind
    position: Axis
    typical: Index
    parent: Block | None
    is_contiguous: bool = False

    @property
    def path(self) -> list[Block]:
        return [*(self.parent.path if self.parent else ()), self]


@dataclass(eq=False)
class Level:
    axes: list[Axis]
    is_parallel: bool
    body: list[Let | Update | Store | Level]
    accumulators: list[Accumulator] = field(default_factory=list)
    is_contiguous: bool = False
    whole_length: int = 0  # If one block holds it.
    block: Block = field(init=False)

    @property
    def extent(self) -> Index:
        return product(axis.extent for axis in self.axes)

    @property
    def typical(self) -> Index:
        return product(map(upper_extent, self.axes))

    def statements(self) -> Iterator[tuple[Let | Update | Store, Level]]:
        """Each with the level that holds it."""
        for item in self.body:
            if isinstance(item, Level):
                yield from item.statements()
            else:
                yield item, self


Item = Let | Update | Store | Level


def arrange(body: Sequence[Statement]) -> tuple[list[Item], list[Block]]:
    """The statements in levels, and the blocks, each after its parent."""
    traffic = _traffic(body)
    heavy = {axis for axis, points in traffic.items() if 4 * points >= max(traffic.values())}
    items = [_level(each, heavy) if isinstance(each, Loop) else each for each in body]
    blocks: list[Block] = []
    _assign_blocks(items, None, blocks)
    return items, blocks


def _traffic(body: Sequence[Statement]) -> Counter[Axis]:
    """For each axis, the elements of the accesses that it walks in sequence."""
    traffic: Counter[Axis] = Counter()
    for access in accesses_in(body):
        axes = axes_of(access.offset)
        points = product(max(hint(upper_extent(axis)), 1) for axis in axes)
        for axis in axes:
            if 0 < typical_stride(access.offset, axis, _STEPS) <= 2 * _STEPS:
                traffic[axis] = max(traffic[axis], hint(points))
    return traffic


def _level(loop: Loop, heavy: set[Axis], room: int = _WHOLE_ELEMENTS) -> Level:
    axes, body = [loop.axis], list(loop.body)
    while isinstance(inner := body[-1], Loop) and all(isinstance(each, Let) for each in body[:-1]):
        if inner.span is not loop.span or inner.accumulators or not is_size(inner.axis.extent):
            break
        axes.append(inner.axis)
        body[-1:] = inner.body
    is_contiguous = not heavy.isdisjoint(axes)
    inner_room = room // COALESCED if is_contiguous else room
    items = [_level(each, heavy, inner_room) if isinstance(each, Loop) else each for each in body]
    level = Level(axes, loop.span is Span.PARALLEL, items, loop.accumulators, is_contiguous)
    if level.is_parallel:
        return _tiled(level, heavy)
    longest = bound(level.extent, upper=True)
    if isinstance(longest, int) and longest <= (_WHOLE_ROW if level.is_contiguous else _WHOLE_OTHER):
        is_snug = longest <= 2 * hint(level.typical)
        if is_snug and power_of_two(longest) * _whole_elements(items) <= room:
            level.whole_length = max(longest, 1)
    return level


def _whole_elements(items: Sequence[Item]) -> int:
    levels = (item for item in items if isinstance(item, Level))
    return max((power_of_two(each.whole_length) * _whole_elements(each.body) for each in levels), default=1)


def _tiled(level: Level, heavy: set[Axis]) -> Level:
    """Where operands lie across each other, a block of two dimensions reads and writes all of them in sequence."""
    walked = [place for place, axis in enumerate(level.axes, 1) if axis in heavy]
    if len(walked) < 2 or any(isinstance(item, Level) for item in level.body):
        return level
    inner = Level(level.axes[walked[-2] :], True, level.body, is_contiguous=True)
    outer = Level(level.axes[: walked[-2]], True, [inner], is_contiguous=True)
    return outer if min(hint(inner.extent), hint(outer.axes[-1].extent)) >= _SHORTEST_SIDE else level


def _assign_blocks(items: Sequence[Item], parent: Block | None, blocks: list[Block]) -> None:
    for level in (item for item in items if isinstance(item, Level)):
        kind: Kind = "grid" if level.is_parallel else "whole" if level.whole_length else "loop"
        alike = (each for each in blocks if each.kind == kind == "whole" and each.parent is parent)
        block = next((each for each in alike if each.position.extent == level.extent), None)
        if block is None:
            block = Block(kind, Axis(level.extent), level.whole_length or _typical(level, parent), parent)
            blocks.append(block)
        level.block = block
        block.is_contiguous |= level.is_contiguous
        _assign_blocks(level.body, block, blocks)


def _typical(level: Level, parent: Block | None) -> Index:
    """An extent read from data is a sparse row's. Its bound, which is all entries, is shared between the rows."""
    for atom in atoms_of(level.extent):
        if isinstance(atom, Lookup):
            return atom.extent // maximum(parent.path[0].typical, 1) if parent else atom.extent
    return level.typical
