"""Chooses the loops that run on blocks of lanes: at most one on each path through the tree."""

import math
from collections.abc import Callable, Sequence

from ..ir.contraction import TileElement
from ..ir.index import Axis, Index, axes_of, hint, stride_of
from ..ir.patterns import PERIOD, lane_offsets, within_one_vector
from ..ir.scalar import Load, Position, Uniform, Within
from ..planning.cost import operation_cost
from ..planning.nest import upper_extent
from ..units import WORTH_THREADS
from .ir import Kernel, Let, Loop, Span, Statement, Store, Update, flatten, used_by

_LANES = 8  # A typical width: the choice hardly depends on it.
_BY_LANE = 3 * _LANES
_LOOP_ENTRY = 4
_ACROSS_LANES = 10
_THREADS_LOST = 4  # The outermost loop is then a single block, which one thread runs.


def choose_lanes(kernel: Kernel) -> None:
    for loop in _best(kernel.body, needs_threads=hint(kernel.work) >= WORTH_THREADS)[1]:
        loop.lanes = True


def _best(body: Sequence[Statement], needs_threads: bool = False) -> tuple[float, list[Loop]]:
    """The least cost of running the statements once, and the loops to mark for it."""
    total, marked = 0.0, []
    for statement in body:
        if not isinstance(statement, Loop):
            total += _cost(statement, None)
            continue
        trips = max(hint(upper_extent(statement.axis)), 1)
        inner, chosen = _best(statement.body)
        cost = trips * inner
        if _may_use_lanes(statement):
            blocks = math.ceil(trips / _LANES) * sum(_cost(each, statement.axis) for each in statement.body)
            blocks += _ACROSS_LANES * len(statement.accumulators)
            if statement.span is Span.PARALLEL and needs_threads and trips <= 2 * _LANES:
                blocks *= _THREADS_LOST
            if blocks < cost:
                cost, chosen = blocks, [statement]
        total += cost + _LOOP_ENTRY
        marked += chosen
    return total, marked


def _cost(statement: Statement, lanes: Axis | None) -> float:
    def moving(index: Index, cheap: Sequence[Index] | None) -> float:
        if lanes is None:
            return 1
        stride = stride_of(index, lanes)
        return 1 if stride is not None and (cheap is None or stride in cheap) else _BY_LANE

    def repeating(index: Index, find: Callable[[Index, Axis, int], list[int] | None]) -> float:
        is_uneven = lanes is not None and stride_of(index, lanes) is None
        return 2 if lanes is not None and is_uneven and find(index, lanes, PERIOD) else _BY_LANE

    match statement:
        case Loop():
            trips = max(hint(upper_extent(statement.axis)), 1)
            return _LOOP_ENTRY + trips * sum(_cost(each, lanes) for each in statement.body)
        case Store():
            return min(moving(statement.offset, (1,)), moving(statement.offset, (2,)) * _LANES)
        case Let(Load() as load):
            return min(moving(load.offset, (0, 1, 2)), repeating(load.offset, within_one_vector))
        case Let(TileElement() as element):
            return _BY_LANE if lanes is not None and lanes in element.indices[:-1] else 1
        case Let(Within() as value) if lanes in axes_of(value.indices[1]):
            return _BY_LANE
        case Let(Position() | Within() as value):
            return min(moving(value.indices[0], None), repeating(value.indices[0], lane_offsets))
        case Let(Uniform() as value):
            return moving(value.indices[0], (0, 1)) * operation_cost(value)
        case Let(value):
            return operation_cost(value)
    return 1


def _may_use_lanes(loop: Loop) -> bool:
    statements = list(flatten(loop.body))
    for statement in statements:
        if isinstance(statement, Loop) and loop.axis in axes_of(statement.axis.extent):
            return False
        if isinstance(statement, Store) and statement.may_collide:
            stride = stride_of(statement.offset, loop.axis)
            if stride is None or stride == 0 or axes_of(stride):
                return False
    # A scan reads its running result, so its steps cannot run side by side.
    running = {statement.accumulator for statement in statements if isinstance(statement, Update)}
    running.difference_update(*(statement.accumulators for statement in statements if isinstance(statement, Loop)))
    return not any(value in running for statement in statements for value in used_by(statement))
