"""Chooses, for each buffer, between storing it and computing it again wherever it is read."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..ir.contraction import Contraction, Matmul
from ..ir.index import Axis, Index, Operation, atoms_of, dot, hint, is_size
from ..ir.program import Call, Mutation, Program
from ..ir.rewriting import Rewriter, masked
from ..ir.scalar import Load, Read, Scalar
from ..ir.tensor import Buffer, Mode, Origin, Stage, dense_strides
from ..targets import Target
from .cost import access_cost, operation_cost
from .layout import heaviest_first, order_axes, strides_following
from .nest import Nest, upper_extent
from .operands import Operands, in_place
from .splitting import split_reduction

# Inlining recurses, and a stored link in a long chain is forwarded in registers anyway.
MAX_DEPTH = 24
_LONGEST_VECTOR, _CHEAP = 8192, 40
MAX_INDEX_SIZE = 150  # Indices with divisions or clamps multiply in size as one is put into another.


@dataclass
class Demand:
    evaluations: int = 0
    reads: int = 0
    by_routine: bool = False


@dataclass
class Inlined:
    cost: float  # For each element, with all that is inlined into it.
    depth: int
    is_copy: bool
    drains_routine: bool  # It is the only reader of a routine's result, so storing it instead costs nothing.
    index_size: int = 1


@dataclass
class Schedule:
    targets: dict[torch.device, Target]
    steps: list[Nest | Call] = field(default_factory=list)
    operands: dict[Contraction, Operands] = field(default_factory=dict)
    score_mods: dict[Contraction, Nest] = field(default_factory=dict)


def inline(program: Program, copies: Mapping[str, int] = {}) -> Schedule:
    """Turns the buffers that are worth storing into loop nests, and drops those that nothing needs.

    `copies` says for the nodes of repeated blocks how many each stands for. All those read what the blocks share.
    """
    return _Inliner(program, copies).run()


class _Inliner:
    def __init__(self, program: Program, copies: Mapping[str, int]) -> None:
        self.copies = copies
        self.demand: dict[Buffer, Demand] = defaultdict(Demand)
        self.inlined: dict[Buffer, Inlined] = {}
        self.schedule = Schedule(program.targets)
        self.steps = [step for step in reversed(program.steps) if self.count_reads(step)][::-1]

    def count_reads(self, step: Buffer | Call | Mutation) -> bool:
        """Visited last step first. Returns whether the step is needed."""
        if isinstance(step, Mutation):
            self.count_stage(step.stage, step.origin)
        elif isinstance(step, Buffer):
            if not (step in self.demand or step.tensor or step.may_fault):
                return False
            if step.beside:
                self.demand[step.beside].reads += 1
            for stage in step.stages:
                if not stage.shares_reads:
                    self.count_stage(stage, step.origin)
            for stage in step.contraction.operands.values() if step.contraction else ():
                self.count_stage(stage, step.origin, by_routine=True)
            if step.contraction and step.contraction.score_mod:
                self.count_stage(step.contraction.score_mod, step.origin)
        return True

    def count_stage(self, stage: Stage, reader: Origin, by_routine: bool = False) -> None:
        points = _points(stage)
        for buffer, indices in {(node.buffer, node.indices) for node in stage.nodes() if isinstance(node, Read)}:
            demand = self.demand[buffer]
            times = 1 if buffer.origin.node in self.copies else self.copies.get(reader.node, 1)
            demand.evaluations += times * (1 if all(map(is_size, indices)) else points)
            demand.reads += times
            demand.by_routine |= by_routine

    def run(self) -> Schedule:
        for step in self.steps:
            if isinstance(step, Call):
                self.schedule.steps.append(step)
            elif isinstance(step, Mutation):
                self.add_nest(step.target, step.stage, step.origin)
            elif not self.try_inline(step):
                if step.contraction:
                    self.place_operands(step.contraction, step)
                for stage in step.stages:
                    self.add_nest(step, stage, step.origin)
        return self.schedule

    def try_inline(self, buffer: Buffer) -> bool:
        if buffer.tensor or buffer.must_store or buffer.contraction or len(buffer.stages) != 1:
            return False
        [stage] = buffer.stages
        if stage.mode is not Mode.STORE:
            return False
        summary, demand = self.summarize(stage), self.demand[buffer]
        elements, size = hint(buffer.elements), buffer.dtype.itemsize
        if demand.by_routine:
            worthwhile = summary.is_copy and demand.reads == 1
        elif summary.drains_routine:
            worthwhile = demand.reads == 1 and demand.evaluations <= elements
        else:
            stored = elements * (summary.cost + size) + demand.evaluations * size
            worthwhile = demand.evaluations * summary.cost <= stored or self.is_not_worth_a_launch(buffer, summary)
        if worthwhile and summary.depth <= MAX_DEPTH and summary.index_size <= MAX_INDEX_SIZE:
            self.inlined[buffer] = summary
        return buffer in self.inlined

    def is_not_worth_a_launch(self, buffer: Buffer, summary: Inlined) -> bool:
        """Such as a batch norm's factors. A GPU computes them again while it waits for memory."""
        is_vector = buffer.origin.weights_only and hint(buffer.elements) <= _LONGEST_VECTOR
        return is_vector and summary.cost <= _CHEAP and self.schedule.targets[buffer.device].has_streams

    def summarize(self, stage: Stage) -> Inlined:
        nodes, points = stage.nodes(), _points(stage)
        reads = {(node.buffer, node.indices): node for node in nodes if isinstance(node, Read)}.values()
        summary = Inlined(sum(map(operation_cost, nodes)), 1, len(nodes) == len(reads) == 1, False)
        for read in reads:
            below = self.inlined.get(read.buffer)
            operations = sum(isinstance(atom, Operation) for index in read.indices for atom in atoms_of(index))
            summary.index_size = max(summary.index_size, (1 + operations) * (below.index_size if below else 1))
            if below:
                summary.cost += below.cost
                summary.depth = max(summary.depth, below.depth + 1)
                summary.is_copy &= below.is_copy
                summary.drains_routine |= below.drains_routine
            else:
                summary.cost += access_cost(read, points)
                is_only_reader = self.demand[read.buffer].reads == 1 and not read.buffer.tensor
                summary.drains_routine |= bool(read.buffer.contraction) and is_only_reader
        return summary

    def expander(self, expanded: dict[tuple[Buffer, tuple[Index, ...]], Scalar]) -> Rewriter:
        """Replaces each read by the expression inlined there, or by a load, and notes it in `expanded`."""

        def expand(node: Scalar) -> Scalar:
            if not isinstance(node, Read):
                return node
            buffer, key = node.buffer, (node.buffer, node.indices)
            if key not in expanded:
                if buffer in self.inlined:
                    [stage] = buffer.stages
                    values = {axis: at for axis, at in zip(stage.indices, node.indices) if isinstance(axis, Axis)}
                    expanded[key] = Rewriter(values, expand).scalar(stage.value)
                else:
                    assert buffer.strides is not None
                    expanded[key] = Load(buffer, (dot(node.indices, buffer.strides),))
            return masked(expanded[key], node.mask)

        return Rewriter({}, expand)

    def add_nest(self, buffer: Buffer, stage: Stage, origin: Origin) -> None:
        expanded: dict[tuple[Buffer, tuple[Index, ...]], Scalar] = {}
        expander = self.expander(expanded)
        value, indices = expander.scalar(stage.value), [expander.index(index) for index in stage.indices]
        offsets = heaviest_first(value, None if buffer.strides is None else (buffer, dot(indices, buffer.strides)))
        if buffer.strides is None:
            order = order_axes([index for index in stage.indices if isinstance(index, Axis)], offsets)
            buffer.strides = strides_following(buffer, stage, order)
        target, axes, inner = self.schedule.targets[buffer.device], stage.axes, stage.inner
        if target.runs_blocks and stage.overwrites:  # Writes that collide are atomic there, and have no order.
            axes, inner = (*inner, *axes), ()
        if not buffer.contraction:
            axes = order_axes(axes, offsets)
        if stage.mode is Mode.REDUCE and all(is_size(axis.extent) for axis in inner):
            inner = order_axes(inner, offsets)
        offset = dot(indices, buffer.strides)
        nest = Nest(buffer, offset, value, axes, origin, inner, stage.mode, stage.combine, stage.overwrites)
        nest.contraction = buffer.contraction
        nest.inlined = tuple(source.origin for source, _ in expanded if source in self.inlined)
        self.schedule.steps += split_reduction(nest, target)

    def place_operands(self, contraction: Contraction, result: Buffer) -> None:
        contraction.side_results = [side for side in contraction.side_results if side in self.demand]
        placed = self.schedule.operands[contraction] = {}
        target = self.schedule.targets[result.device]
        for name, stage in contraction.operands.items():
            operand = in_place(contraction, name, self.expander({}).scalar(stage.value), stage.indices, target)
            if operand is None:
                shape = tuple(index.extent if isinstance(index, Axis) else 1 for index in stage.indices)
                # A matrix product takes any layout, so that copy follows its source.
                strides = None if type(contraction) is Matmul else dense_strides(shape)
                dtype = contraction.stored_as(name, stage.value.dtype)
                copy = Buffer(shape, dtype, strides=strides, device=result.device, origin=result.origin)
                self.add_nest(copy, stage, result.origin)
                assert copy.strides is not None
                element = Load(copy, (dot(stage.indices, copy.strides),))
                operand = in_place(contraction, name, element, stage.indices, target)
                assert operand is not None
            placed[name] = operand
        if mod := contraction.score_mod:  # The scores exist only as the routine's tile.
            scores, value = Buffer((), torch.float32, device=result.device), self.expander({}).scalar(mod.value)
            self.schedule.score_mods[contraction] = Nest(scores, mod.indices[2], value, mod.axes, result.origin)


def _points(stage: Stage) -> int:
    points = 1
    for axis in (*stage.axes, *stage.inner):
        points *= hint(upper_extent(axis))
    return points
