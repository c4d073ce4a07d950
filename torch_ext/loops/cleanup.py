"""Shrinks the buffers that only one kernel sees: to nothing, or to one row."""

from collections import defaultdict
from collections.abc import Container

from ..ir.index import Index, axes_of, bound, hint, is_within, maximum, substitute
from ..ir.scalar import Checked, Load, Scalar
from ..ir.tensor import Buffer
from ..units import CACHE_BYTES
from .ir import Kernel, Let, Loop, Span, Statement, Store, Update, accesses_in, flatten, used_by


def remove_dead_statements(kernel: Kernel, private: Container[Buffer]) -> None:
    """A store goes if its value reached every reader in a register."""
    live: set[Scalar | Buffer] = set()

    def is_needed(statement: Statement) -> bool:
        match statement:
            case Let(value):
                return value in live or isinstance(value, Checked)
            case Update(accumulator):
                return accumulator in live
            case Store(buffer):
                return buffer in live or buffer not in private
            case Loop():
                sweep(statement.body)
                statement.accumulators = [each for each in statement.accumulators if each in live]
                return bool(statement.body)

    def sweep(body: list[Statement]) -> None:
        kept = []
        for statement in reversed(body):
            if is_needed(statement):
                kept.append(statement)
                live.update(used_by(statement))
                if isinstance(statement, Let) and isinstance(statement.value, Load):
                    live.add(statement.value.buffer)
        body[:] = reversed(kept)

    sweep(kernel.body)


def localize(kernel: Kernel, private: Container[Buffer]) -> None:
    """Every row then reuses the same memory, which stays in cache."""
    grid = [loop for loop in flatten(kernel.body) if isinstance(loop, Loop) and loop.span is Span.PARALLEL]
    if not grid or any(loop.lanes for loop in grid):
        return
    first_row = {loop.axis: 0 for loop in grid}
    accesses: dict[Buffer, list[Load | Store]] = defaultdict(list)
    for access in accesses_in(kernel.body):
        if access.buffer in private:
            accesses[access.buffer].append(access)

    for buffer, uses in accesses.items():
        offsets = [substitute(use.offset, first_row) for use in uses]
        starts = {use.offset - offset for use, offset in zip(uses, offsets)}
        length: Index = 0
        for offset in offsets:
            length = maximum(length, (bound(offset, upper=True) or 0) + 1)
        is_one_row = len(starts) == 1 and axes_of(starts.pop()) <= first_row.keys()
        is_small = hint(length) * buffer.dtype.itemsize <= CACHE_BYTES
        if is_one_row and is_small and all(is_within(offset, length) for offset in offsets):
            kernel.locals[buffer] = length
            for use, offset in zip(uses, offsets):
                if isinstance(use, Store):
                    use.offset = offset
                else:
                    use.indices = (offset,)
