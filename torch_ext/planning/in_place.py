"""Updates tensors in place. A write to part of a tensor arrives as a copy of all of it, which is then overwritten.

Where the original is never needed again, the two become one buffer and the copy goes: a new token costs a KV cache one
row, and not its whole length.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from ..ir.program import Call
from ..ir.rewriting import Rewriter
from ..ir.scalar import Load, Scalar
from ..ir.tensor import Buffer
from .inlining import Schedule
from .nest import Nest


def reuse_in_place(schedule: Schedule) -> Schedule:
    updated = {step.buffer for step in schedule.steps if isinstance(step, Nest) and step.overwrites}
    if not updated:
        return schedule
    uses = _positions_of_uses(schedule)
    copies: dict[float, tuple[Buffer, Buffer]] = {
        position: pair for position, step in enumerate(schedule.steps) if (pair := _as_copy(step))
    }
    successors: dict[Buffer, Buffer] = {}

    def final(buffer: Buffer) -> Buffer:
        while buffer in successors:
            buffer = successors[buffer]
        return buffer

    for position, (source, target) in copies.items():
        if source.tensor or updated.isdisjoint((source, target)) or max(uses[source]) > position:
            continue
        birth = min(uses[source])
        # The source takes the target's memory from its birth. Being born as a copy of the target disturbs nothing.
        harmless = {position, birth} if birth in copies and copies[birth][0] is target else {position}
        if not any(birth <= use <= position or use == math.inf for use in uses[target] - harmless):
            successors[source] = target
            uses[target] |= uses[source]
            updated.add(target)

    homes = {buffer: final(buffer) for buffer in successors}
    idle = {position for position, (source, target) in copies.items() if final(source) is final(target)}
    steps = [_moved(step, homes) for position, step in enumerate(schedule.steps) if position not in idle]
    operands = {
        contraction: {name: replace(each, buffer=final(each.buffer)) for name, each in placed.items()}
        for contraction, placed in schedule.operands.items()
    }
    score_mods: Any = {contraction: _moved(nest, homes) for contraction, nest in schedule.score_mods.items()}
    return Schedule(schedule.targets, steps, operands, score_mods)


def _positions_of_uses(schedule: Schedule) -> dict[Buffer, set[float]]:
    uses: dict[Buffer, set[float]] = defaultdict(set)
    for position, step in enumerate(schedule.steps):
        if isinstance(step, Call):
            for buffer in (*step.reads, *step.writes):
                uses[buffer].add(math.inf if step.is_view else position)
            continue
        operands = schedule.operands[step.contraction].values() if step.contraction else ()
        mod = schedule.score_mods.get(step.contraction) if step.contraction else None
        for buffer in (
            step.buffer,
            *(access.buffer for access in (*step.loads, *operands, *(mod.loads if mod else ()))),
        ):
            uses[buffer].add(position)
        for side in step.contraction.side_results if step.contraction else ():
            uses[side].add(math.inf)
    return uses


def _as_copy(step: Nest | Call) -> tuple[Buffer, Buffer] | None:
    """(source, target), if the step copies a whole buffer to another that is laid out like it."""
    if isinstance(step, Call) or step.inner or not isinstance(step.value, Load) or step.value.inputs:
        return None
    source, target = step.value.buffer, step.buffer
    is_alike = (source.shape, source.dtype) == (target.shape, target.dtype) and step.value.offset == step.offset
    return (source, target) if is_alike and step.position.extent == target.elements and not step.combine else None


def _moved(step: Nest | Call, homes: dict[Buffer, Buffer]) -> Nest | Call:
    def move(node: Scalar) -> Scalar:
        if isinstance(node, Load) and node.buffer in homes:
            return Load(homes[node.buffer], node.indices, node.mask)
        return node

    if isinstance(step, Call) or not any(buffer in homes for buffer in (step.buffer, *(x.buffer for x in step.loads))):
        return step
    rewriter = Rewriter({}, move)
    buffer = homes.get(step.buffer, step.buffer)
    return replace(step, buffer=buffer, value=rewriter.scalar(step.value), offset=rewriter.index(step.offset))
