"""From a fused group to loops. Within a row, nests share a loop wherever their dependences allow."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from ..ir.index import Axis, Index, axes_of, product, substitute
from ..ir.scalar import Checked
from ..ir.tensor import Buffer, Mode
from ..planning.groups import Group, RoutineGroup, RowGroup, conflicts
from ..planning.nest import Footprint, Nest, refine, spread
from ..targets import Target
from .cleanup import localize, remove_dead_statements
from .ir import Accumulator, Kernel, Loop, Routine, Span, Store, flatten
from .numbering import Writer
from .vectorize import choose_lanes


def build_kernel(group: Group, private: Container[Buffer], target: Target) -> Kernel:
    """`private` buffers are seen by no other step, so they need to exist only as far as this kernel reads them."""
    writer = Writer()
    origins = list(dict.fromkeys(origin for nest in group.nests for origin in nest.origins))
    line = next((nest for nest in group.nests if isinstance(nest.value, Checked)), group.nests[0]).origin.line
    kernel = Kernel(writer.body, origins, group.work, line, group.nests[0].overwrites, group.device)
    kernel.writes_input = any(nest.writes_input for nest in group.nests)
    if isinstance(group, RoutineGroup):
        kernel.routine = Routine(group.contraction, group.operands, group.nests[0].value.indices)
        _write_epilogue(writer, group)
        kernel.prologue = _score_kernel(group, group.score_mod) if group.score_mod else None
    else:
        assert isinstance(group, RowGroup)
        _write_rows(writer, group)
    remove_dead_statements(kernel, private)
    if not target.runs_blocks:
        choose_lanes(kernel)
        localize(kernel, private)
    return kernel


def _score_kernel(group: RoutineGroup, nest: Nest) -> Kernel:
    """It replaces each score where the routine has it, a vector of queries at a time."""
    writer, stage = Writer(), group.contraction.score_mod
    assert stage is not None
    routine = Routine(group.contraction, {}, stage.indices, scores=nest.buffer)
    kernel = Kernel(writer.body, [], 0, nest.origin.line, False, group.device, routine, {nest.buffer: 0})
    with writer.loops(nest.axes, Span.TILE):
        writer.store(Store(nest.buffer, nest.offset, writer.rewriter({}).scalar(nest.value)))
    for loop in flatten(kernel.body):
        if isinstance(loop, Loop):
            loop.lanes = loop.axis is stage.indices[2]
    return kernel


def _write_epilogue(writer: Writer, group: RoutineGroup) -> None:
    with writer.loops(group.nests[0].axes, Span.TILE):
        for nest in group.nests:
            rewriter = writer.rewriter(group.axis_values(nest))
            writer.store(Store(nest.buffer, rewriter.index(nest.offset), rewriter.scalar(nest.value)))


@dataclass(eq=False)
class _Task:
    """A nest on its way into the loop tree."""

    nest: Nest
    footprint: Footprint
    position: Index
    within: Axis | None  # What is left of the nest's own axes.
    term: Index = 0  # The position along its inner axes, once their loop is open.
    accumulator: Accumulator | None = None
    inner_is_open: bool = False

    def bind(self, axis: Axis, value: Index) -> None:
        if value is axis:
            return
        values = {axis: value}
        if self.within and (extent := substitute(self.within.extent, values)) != self.within.extent:
            old, self.within = self.within, Axis(extent)
            values[old] = self.within
        self.footprint = self.footprint.bind(values)
        self.position, self.term = substitute(self.position, values), substitute(self.term, values)

    @property
    def inner_extents(self) -> list[Index]:
        values = spread(self.position, self.nest.axes)
        return [substitute(axis.extent, values) for axis in self.nest.inner]

    @property
    def next_extent(self) -> Index | None:
        if self.within:
            return self.within.extent
        return product(self.inner_extents) if self.nest.inner and not self.inner_is_open else None

    def footprint_along(self, axis: Axis) -> Footprint:
        """With `axis` as the task's next loop."""
        return self.footprint.bind({self.within: axis} if self.within else spread(axis, self.nest.inner))

    def enter(self, axis: Axis) -> None:
        self.footprint = self.footprint_along(axis)
        if self.within:
            self.position, self.within = substitute(self.position, {self.within: axis}), None
        else:
            self.term, self.inner_is_open = axis, True

    @property
    def axis_values(self) -> dict[Axis, Index]:
        return spread(self.position, self.nest.axes) | (
            spread(self.term, self.nest.inner) if self.inner_is_open else {}
        )


@dataclass
class _Pass:
    """One loop and the tasks that share it, or with no axis, one task's statements."""

    axis: Axis | None
    tasks: list[_Task]


def _write_rows(writer: Writer, group: RowGroup) -> None:
    row = Axis(group.rows)
    tasks = []
    for nest in group.nests:
        cut = group.cut(nest, row, group.chunks)
        assert cut is not None
        tasks.append(_Task(nest, nest.flat.bind({nest.position: cut[0]}), *cut))
    with writer.loops(_refined(row, tasks), Span.PARALLEL):
        _write_tasks(writer, tasks)


def _refined(axis: Axis, tasks: Sequence[_Task]) -> tuple[Axis, ...]:
    is_innermost = all(task.next_extent is None for task in tasks)
    addresses = [index for task in tasks for index in task.footprint.addresses] if is_innermost else []
    axes, position = refine(axis, [index for task in tasks for index in task.footprint.indices], addresses)
    if axis.extent == 1:
        axes, position = (), 0
    for task in tasks:
        task.bind(axis, position)
    return axes


def _write_tasks(writer: Writer, tasks: Sequence[_Task]) -> None:
    for each in _passes(tasks):
        if each.axis is None:
            _write_point(writer, each.tasks[0])
            continue
        combining = [task for task in each.tasks if not task.within and task.nest.mode in (Mode.REDUCE, Mode.SCAN)]
        accumulators = [writer.accumulator(task.nest.combine, task.nest.value.dtype) for task in combining]
        for task, accumulator in zip(combining, accumulators):
            task.accumulator = accumulator
        for task in each.tasks:
            task.enter(each.axis)
        with writer.loops(_refined(each.axis, each.tasks) or (each.axis,), Span.WHOLE, accumulators):
            _write_tasks(writer, each.tasks)
        for task, accumulator in zip(combining, accumulators):
            if task.nest.mode is Mode.REDUCE:
                offset = writer.rewriter(spread(task.position, task.nest.axes)).index(task.nest.offset)
                writer.store(Store(task.nest.buffer, offset, accumulator))


def _write_point(writer: Writer, task: _Task) -> None:
    nest = task.nest
    rewriter = writer.rewriter(task.axis_values)
    value = rewriter.scalar(nest.value)
    if task.accumulator is not None:
        writer.update(task.accumulator, value)
        if nest.mode is Mode.REDUCE:
            return
        value = task.accumulator
    combine = nest.combine if nest.mode is Mode.ACCUMULATE else ""
    writer.store(Store(nest.buffer, rewriter.index(nest.offset), value, combine, may_collide=nest.overwrites))


def _passes(tasks: Sequence[_Task]) -> list[_Pass]:
    passes: list[_Pass] = []
    for task in tasks:
        extent = task.next_extent
        home = None
        for each in reversed(passes if extent is not None else []):
            needed = [other for other in each.tasks if _meets(other, task)]
            axis = each.axis
            if axis and axis.extent == extent and all(_keeps_step(other, task, axis) for other in needed):
                home = each
            if needed:
                break
        if home:
            home.tasks.append(task)
        else:
            passes.append(_Pass(None if extent is None else Axis(extent), [task]))
    return passes


def _meets(earlier: _Task, later: _Task) -> bool:
    return any(True for _ in conflicts(earlier.nest, earlier.footprint, later.nest, later.footprint))


def _keeps_step(earlier: _Task, later: _Task, axis: Axis) -> bool:
    """Whether, in one loop, each iteration would touch only what that same iteration stores. A total never is."""
    pairs = conflicts(earlier.nest, earlier.footprint_along(axis), later.nest, later.footprint_along(axis))
    return all(load == store and axis in axes_of(store) for load, store in pairs)
