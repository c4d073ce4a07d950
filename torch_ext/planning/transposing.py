"""Spares an elementwise nest the gathering of an operand that lies across its rows.

A routine transposes that operand a tile at a time, and fusion makes the nest its epilogue. A GPU kernel does that by
itself, with a block of two dimensions.
"""

from dataclasses import replace

import torch

from ..ir.contraction import TileElement, Transposition
from ..ir.index import Axis, Index, dot, hint, is_size, product, stride_of, substitute
from ..ir.rewriting import Rewriter
from ..ir.scalar import Load, Scalar
from ..ir.tensor import Buffer, dense_strides, domain
from .inlining import Schedule
from .nest import Nest, refine, spread
from .operands import StridedOperand

_SHORTEST_SIDE = 16
_MIN_ELEMENTS = 32 * 1024  # Below this a gather finds its lines in the first cache.


def tile_transposes(schedule: Schedule) -> Schedule:
    result = Schedule(schedule.targets, [], dict(schedule.operands), schedule.score_mods)
    for step in schedule.steps:
        if isinstance(step, Nest) and _may_gain(step) and not schedule.targets[step.buffer.device].runs_blocks:
            result.steps += _tiled(step, result) or [step]
        else:
            result.steps.append(step)
    return result


def _may_gain(nest: Nest) -> bool:
    return not (nest.inner or nest.contraction or nest.is_sequential) and hint(nest.position.extent) >= _MIN_ELEMENTS


def _tiled(nest: Nest, schedule: Schedule) -> list[Nest] | None:
    axes, position = refine(nest.position, nest.flat.indices)
    if len(axes) < 2 or hint(axes[-1].extent) < _SHORTEST_SIDE:
        return None
    column = axes[-1]
    footprint = nest.flat.bind({nest.position: position})
    across = [(buffer, offset) for buffer, offset in footprint.loads if stride_of(offset, column) not in (0, 1)]
    if len(across) != 1 or stride_of(footprint.store, column) != 1:
        return None
    [(source, offset)] = across
    step = stride_of(offset, column)
    row = next((axis for axis in axes if stride_of(offset, axis) == 1 and hint(axis.extent) >= _SHORTEST_SIDE), None)
    if row is None or step is None or not is_size(step) or hint(step) < 0 or source.dtype != torch.float32:
        return None
    nest = nest.rewritten(spread(position, nest.axes), axes=axes)
    loads = [load for load in nest.loads if load.buffer is source and load.offset == offset]
    if not loads or any(load.inputs for load in loads):
        return None

    others = [axis for axis in axes if axis not in (row, column)]
    shape = (product(axis.extent for axis in others), row.extent, column.extent)
    tile_axes, at = domain(shape)
    start: dict[Axis, Index] = {row: 0, column: 0, **spread(at[0], others)}
    transposition = Transposition(*shape, {})
    schedule.operands[transposition] = {"source": StridedOperand(source, substitute(offset, start), at[0], (1, step))}
    transposed = Buffer(shape, torch.float32, strides=dense_strides(shape), origin=nest.origin)
    first = Nest(
        transposed,
        dot(at, dense_strides(shape)),
        TileElement(at[0], at[1], at[2]),
        tile_axes,
        nest.origin,
        contraction=transposition,
    )

    order = [*others, row, column]
    element = Load(transposed, (dot(order, dense_strides([axis.extent for axis in order])),))

    def from_tile(node: Scalar) -> Scalar:
        return element if node in loads else node

    return [first, replace(nest, value=Rewriter({}, from_tile).scalar(nest.value))]
