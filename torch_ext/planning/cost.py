"""The cost model of loop nests, in the unit of units.py."""

import math
from collections.abc import Iterable

from ..ir.index import hint
from ..ir.operators import OPERATORS
from ..ir.scalar import Access, Apply, Checked, Position, Scalar, Uniform, Within
from ..targets import Target

RANDOM_DRAW = 70


def operation_cost(node: Scalar) -> float:
    """For each element, apart from memory."""
    if isinstance(node, Apply):
        return OPERATORS[node.operator].cost
    return RANDOM_DRAW if isinstance(node, Uniform) else 1 if isinstance(node, Position | Within | Checked) else 0


def access_cost(access: Access, points: int) -> float:
    """For each of `points` evaluations. A broadcast operand comes from memory once and then from the nearest cache."""
    return max(access.buffer.dtype.itemsize * min(hint(access.buffer.elements) / max(points, 1), 1), 0.5)


def element_cost(nodes: Iterable[Scalar], points: int) -> float:
    return sum(access_cost(node, points) if isinstance(node, Access) else operation_cost(node) for node in nodes)


def duration(work: float, rows: int, target: Target) -> float:
    """How long work takes when workers can only take whole rows of it."""
    if target.runs_blocks:  # A GPU's workers are no fixed number, so only too few rows leave it idle.
        return work / max(min(rows, target.workers), 1)
    return work if work < target.worth_sharing else work * math.ceil(rows / target.workers) / max(rows, 1)
