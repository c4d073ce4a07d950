"""C++ for a kernel's loops: their division between threads, their vector steps and their accumulators."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from ..ir.index import Index, Symbol, ceil_divide, hint, product, total
from ..ir.scalar import Access, Apply
from ..loops.ir import Accumulator, Kernel, Let, Loop, Span, Statement, Store, Update, flatten
from ..planning.cost import operation_cost
from ..planning.nest import upper_extent
from .names import Names
from .syntax import ACROSS_LANES, Block, Bounds, operation, value_type
from .values import TILE_COLUMN, TILE_ROW, Values

_ENOUGH_SHARES = 512  # Once the outer loops have this many points, the inner ones are not divided.
_BEYOND_CACHES = 8 << 20  # Elements.
_SCALAR: Sequence[Block | None] = (None,)
_TILE_BOUNDS = (
    ("tile.batch", "tile.batch + 1"),
    (TILE_ROW, f"{TILE_ROW} + tile_rows"),
    (TILE_COLUMN, f"{TILE_COLUMN} + tile_columns"),
)


def indented(lines: Iterator[str] | Sequence[str]) -> Iterator[str]:
    return ("  " + line for line in lines)


def _grain(loop: Loop) -> int:
    """Threads cut a loop of lanes at whole vectors; one with little to do at each step, at whole cache lines."""
    return 1 if not loop.lanes else 16 if any(isinstance(each, Loop) for each in loop.body) else 64


class Statements:
    def __init__(self, kernel: Kernel, names: Names, vector_bytes: int) -> None:
        self.kernel, self.names, self.vector_bytes = kernel, names, vector_bytes
        self.values = Values(kernel, names)
        loops = [each for each in flatten(kernel.body) if isinstance(each, Loop)]
        self.is_flat = not kernel.routine and all(each in kernel.body and not each.accumulators for each in loops)
        self.enclosing: list[Bounds] = []
        self.divided: list[Loop] = []
        for loop in loops:
            shares = self.points(self.divided)
            has_enough = isinstance(shares, int) and shares >= _ENOUGH_SHARES
            if loop.span is Span.PARALLEL and not has_enough and not any(outer.lanes for outer in self.divided):
                self.divided.append(loop)

    def extent(self, loop: Loop) -> Index:
        """A flat kernel takes its length as an argument, so that one build serves every parameter of an optimizer."""
        extent = loop.axis.extent
        return Symbol(str(extent), extent) if self.is_flat and loop.lanes and isinstance(extent, int) else extent

    def points(self, loops: Sequence[Loop]) -> Index:
        return product(ceil_divide(self.extent(loop), _grain(loop)) for loop in loops)

    def lines(self) -> Iterator[str]:
        body = self.body(self.kernel.body, [])
        if not self.divided:
            yield from body
            return
        yield f"for (const Range share : team.shares({self.names.index(self.points(self.divided))})) {{"
        yield from indented(body)
        yield "}"

    def body(self, statements: Sequence[Statement], blocks: Sequence[Block]) -> Iterator[str]:
        """Each statement that varies over the lanes is written once for each block."""
        for statement in statements:
            match statement:
                case Let(value):
                    for block in blocks if blocks and self.values.varies(value, blocks[0]) else _SCALAR:
                        yield from self.values.let(value, block)
                case Update(accumulator, value):
                    yield from (self.values.update(accumulator, value, block) for block in blocks or _SCALAR)
                case Store():
                    yield from (self.values.store(statement, block) for block in blocks or _SCALAR)
                case Loop():
                    yield from self.loop(statement, blocks)

    def loop(self, loop: Loop, blocks: Sequence[Block]) -> Iterator[str]:
        spread = {} if blocks else {each: self.blocks_updating(loop, each) for each in loop.accumulators}
        for accumulator in loop.accumulators:
            for block in blocks or spread[accumulator] or _SCALAR:
                name = self.values.name(accumulator) if block is None else self.values.vector_name(accumulator, block)
                kind = value_type(accumulator.dtype, block)
                yield f"{kind} {name} = {self.values.start(accumulator, block)};"
        begin, end = yield from self.bounds(loop)
        if loop.lanes:
            yield from self.lanes_loop(loop, begin, end)
        else:
            axis = self.names.of(loop.axis, "i")
            yield f"for (int64_t {axis} = {begin}; {axis} < {end}; ++{axis}) {{"
            self.enclosing.append(Bounds(loop.axis, begin, end))
            yield from indented(self.body(loop.body, blocks))
            self.enclosing.pop()
            yield "}"
        for accumulator, parts in spread.items():
            if parts:
                combined = self.combined(accumulator, [self.values.vector_name(accumulator, part) for part in parts])
                result = f"{ACROSS_LANES[accumulator.combine]}({combined})"
                yield f"const {value_type(accumulator.dtype, None)} {self.values.name(accumulator)} = {result};"

    def combined(self, accumulator: Accumulator, parts: Sequence[str]) -> str:
        if len(parts) == 1:
            return parts[0]
        halves = (parts[: len(parts) // 2], parts[len(parts) // 2 :])
        return f"({operation(accumulator.combine, [self.combined(accumulator, half) for half in halves])})"

    def bounds(self, loop: Loop) -> Generator[str, None, tuple[str, str]]:
        extent = self.names.index(self.extent(loop))
        if loop.span is Span.TILE:
            assert self.kernel.routine is not None
            return _TILE_BOUNDS[self.kernel.routine.tile.index(loop.axis)]
        if loop not in self.divided:
            return "0", extent
        level = self.divided.index(loop)
        first = total(outer.axis * self.points(self.divided[k + 1 :]) for k, outer in enumerate(self.divided[:level]))
        sizes = (first, self.points([loop]), self.points(self.divided[level + 1 :]))
        yield f"const Range part{level} = steps_in(share, {', '.join(map(self.names.index, sizes))});"
        if loop.lanes:
            return f"part{level}.begin * {_grain(loop)}", f"lesser(part{level}.end * {_grain(loop)}, {extent})"
        return f"part{level}.begin", f"part{level}.end"

    def blocks_updating(self, loop: Loop, accumulator: Accumulator) -> list[Block]:
        """The blocks of the loop of lanes that feeds an accumulator, if one does."""
        for inner in flatten([loop]):
            if isinstance(inner, Loop) and inner.lanes:
                updated = [each.accumulator for each in flatten(inner.body) if isinstance(each, Update)]
                if accumulator in updated:
                    return self.blocks(inner)
        return []

    def blocks(self, loop: Loop) -> list[Block]:
        """The widest value sets the number of lanes. Short reductions are unrolled, to hide the adder's latency."""
        statements = list(flatten(loop.body))
        varying = [s.value for s in statements if isinstance(s, Let) and loop.axis in s.value.axes]
        dtypes = [value.dtype for value in varying] + [
            s.value.dtype for s in statements if isinstance(s, Update | Store)
        ]
        dtypes += [operand.dtype for value in varying if isinstance(value, Apply) for operand in value.operands]
        lanes = self.vector_bytes // max([4, *(dtype.itemsize for dtype in dtypes)])
        copies = 1
        if any(isinstance(statement, Update) for statement in statements):
            cost = sum(operation_cost(value) + isinstance(value, Access) for value in varying)
            copies = 4 if cost <= 6 else 2 if cost <= 16 else 1
            streams = sum(isinstance(x, Access) and hint(x.buffer.elements) >= _BEYOND_CACHES for x in varying)
            if streams > 2 and loop.accumulators:  # Memory sets the pace, and serves streams best in step.
                copies = 1
            while copies > 1 and copies * lanes > hint(upper_extent(loop.axis)):
                copies //= 2
        return [Block(loop.axis, lanes, copy, is_aligned=loop.span is not Span.TILE) for copy in range(copies)]

    def lanes_loop(self, loop: Loop, begin: str, end: str) -> Iterator[str]:
        is_whole = loop not in self.divided and loop.span is not Span.TILE
        rows = self.enclosing[-1] if is_whole and self.enclosing else None
        blocks = [replace(each, bounds=Bounds(loop.axis, begin, end), rows=rows) for each in self.blocks(loop)]
        axis, lanes = self.names.of(loop.axis, "i"), blocks[0].lanes
        # With a known extent, only the forms that will run are written.
        extent = self.extent(loop)
        left = extent if isinstance(extent, int) and loop.span is not Span.TILE else None
        yield f"int64_t {axis} = {begin};"
        for step in (blocks, blocks[:1]) if len(blocks) > 1 else (blocks,):
            width = len(step) * lanes
            if left is None or left >= width:
                yield f"for (; {axis} + {width} <= {end}; {axis} += {width}) {{"
                yield from indented(self.body(loop.body, step))
                yield "}"
                # A thread's share may end between two unrolled steps, whatever the extent.
                if width == lanes or loop not in self.divided or _grain(loop) % width == 0:
                    left = left and left % width
        if left != 0:
            yield f"if ({axis} < {end}) {{"
            yield f"  const int count = {left or f'{end} - {axis}'};"
            yield f"  const Mask<{lanes}> live = first_lanes<{lanes}>(count);"
            yield from indented(self.body(loop.body, [replace(blocks[0], is_tail=True)]))
            yield "}"
