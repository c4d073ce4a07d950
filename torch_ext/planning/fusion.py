"""Puts nests into kernels, in one pass over the schedule."""

from collections import Counter, defaultdict
from dataclasses import replace

from ..ir.contraction import Matmul
from ..ir.index import hint
from ..ir.program import Call
from ..ir.scalar import Load, summands
from ..ir.tensor import Buffer
from .groups import Group, RoutineGroup, RowGroup
from .inlining import Schedule
from .nest import Nest

Step = Group | Call
_SIBLINGS_TRIED = 4
_SMALL_BYTES = 64 * 1024


def fuse(schedule: Schedule) -> tuple[list[Step], set[Buffer]]:
    """The kernels and calls in order, and the buffers that only one kernel sees."""
    fuser = _Fuser(schedule)
    for step in _small_constants_first(schedule.steps):
        if isinstance(step, Call):
            fuser.add_call(step)
        else:
            fuser.add_nest(step)
    steps = _merge_lookups(sorted(fuser.place, key=fuser.place.__getitem__), schedule)
    users = Counter(buffer for step in steps for buffer in {*step.reads, *step.writes})
    written = (buffer for step in steps if isinstance(step, Group) for buffer in step.writes)
    return steps, {buffer for buffer in written if users[buffer] == 1 and buffer.tensor is None}


def _merge_lookups(steps: list[Step], schedule: Schedule) -> list[Step]:
    """Fields that share no input start kernels of their own, and only meet in a concatenation."""
    merged: list[Step] = []
    for step in steps:
        while merged and (both := _merged(merged[-1], step, schedule)):
            merged.pop()
            step = both
        merged.append(step)
    return merged


def _merged(first: Step, second: Step, schedule: Schedule) -> RowGroup | None:
    if not (isinstance(first, RowGroup) and isinstance(second, RowGroup) and (first.looks_up or second.looks_up)):
        return None
    if set(first.writes).isdisjoint([*second.reads, *second.writes]) or all(len(x.stages) < 2 for x in second.writes):
        return None
    if any(nest.is_sequential or nest.writes_input for nest in (*first.nests, *second.nests)):
        return None
    both, target = replace(first, nests=first.nests[:]), schedule.targets[first.device]
    return both if all(both.admit(nest, target, must_share=False) for nest in second.nests) else None


def _small_constants_first(steps: list[Nest | Call]) -> list[Nest | Call]:
    """Such as batch-norm factors: run together at the start, they need no barrier each."""
    early: list[Nest | Call] = []
    late: list[Nest | Call] = []
    unready: set[Buffer | None] = set()
    for step in steps:
        if isinstance(step, Call):
            late.append(step)
            unready.update([step.result, *step.writes])
            continue
        is_small = hint(step.buffer.elements) * step.buffer.dtype.itemsize <= _SMALL_BYTES
        is_ready = unready.isdisjoint([step.buffer, *(load.buffer for load in step.loads)])
        if step.origin.weights_only and is_small and is_ready and not step.contraction:
            early.append(step)
        else:
            late.append(step)
            unready.add(step.buffer)
            unready.update(step.contraction.side_results if step.contraction else ())
    return early + late


class _Fuser:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        nests = (step for step in schedule.steps if isinstance(step, Nest))
        self.reduced = {load.buffer for nest in nests if nest.inner for load in nest.loads}
        self.place: dict[Step, int] = {}
        self.clock = 0
        self.writers: dict[Buffer, dict[Step, None]] = defaultdict(dict)
        self.readers: dict[Buffer, dict[Step, None]] = defaultdict(dict)
        self.awaited: set[Step] = set()
        self.viewed: set[Buffer] = set()  # Their memory is also read under another name.
        self.may_raise: dict[Step, None] = {}  # Later writes to inputs wait for these, and so never store a stand-in.

    def put_last(self, step: Step) -> None:
        self.clock += 1
        self.place[step] = self.clock

    def record(self, step: Step, needs: list[Step], reads: list[Buffer], writes: list[Buffer]) -> None:
        self.awaited.update(other for other in needs if other is not step)
        for buffer in reads:
            self.readers[buffer][step] = None
        for buffer in writes:
            self.writers[buffer][step] = None

    def add_call(self, call: Call) -> None:
        needs = [step for buffer in call.reads for step in self.writers[buffer]]
        needs += [step for buffer in call.writes for step in self.readers[buffer]]
        needs += self.may_raise if call.writes else ()
        if call.reason:
            self.may_raise[call] = None
        self.put_last(call)
        self.record(call, needs, call.reads, [*call.writes, *filter(None, [call.result])])
        if call.is_view:
            self.viewed.update(call.reads)

    def add_nest(self, nest: Nest) -> None:
        fresh = self.new_group(nest)
        reads = fresh.reads
        needs = [step for buffer in reads for step in self.writers[buffer]]
        needs += self.readers[nest.buffer]
        if nest.buffer in self.viewed:
            nest.overwrites = True
            needs += self.place
        if nest.overwrites:
            needs += self.writers[nest.buffer]
        if nest.writes_input:
            needs += self.may_raise
        group = None if nest.contraction or nest.is_sequential else self.join(nest, needs, reads)
        if group is None:
            group = fresh
            self.put_last(group)
        self.record(group, needs, reads, fresh.writes)
        if nest.buffer.may_fault:
            self.may_raise[group] = None

    def new_group(self, nest: Nest) -> Group:
        if nest.contraction:
            operands, score_mod = (
                self.schedule.operands[nest.contraction],
                self.schedule.score_mods.get(nest.contraction),
            )
            return RoutineGroup([nest], nest.contraction, operands, score_mod)
        is_ragged = nest.chunks is not None and len(nest.axes) == 1 and nest.chunks[0] % nest.chunks[1] != 0
        return RowGroup([nest], nest.position.extent, nest.chunks if is_ragged else None)

    def join(self, nest: Nest, needs: list[Step], reads: list[Buffer]) -> Group | None:
        """Tries the producers, then kernels that read or write what the nest does."""
        ready = max(map(self.place.__getitem__, needs), default=0)
        siblings = [*self.writers[nest.buffer], *(step for buffer in reads for step in list(self.readers[buffer])[-2:])]
        producers = sorted(set(needs), key=self.place.__getitem__, reverse=True)
        producers.sort(key=lambda step: not isinstance(step, RoutineGroup))
        later = sorted(
            {step for step in siblings if self.place[step] > ready}, key=self.place.__getitem__, reverse=True
        )
        for step in (*producers, *later[:_SIBLINGS_TRIED]):
            must_move = self.place[step] < ready
            if isinstance(step, Call) or (must_move and step in self.awaited):
                continue
            if nest.writes_input and step in self.may_raise:
                continue
            target = self.schedule.targets[step.device]
            if target.has_libraries and isinstance(step, RoutineGroup) and not self.suits_gpu_epilogue(nest, step):
                continue
            if step.admit(nest, target):
                if must_move:
                    self.put_last(step)
                return step
        return None

    def suits_gpu_epilogue(self, nest: Nest, group: RoutineGroup) -> bool:
        """A later reduction's kernel gets elementwise work for free, and cuBLAS would add only a bias."""
        if type(group.contraction) is not Matmul:
            return True
        if len(group.nests) == 1 and all(isinstance(term, Load) for term in summands(nest.value, nest.buffer.dtype)):
            others = [load.buffer for load in nest.loads if load.buffer is not group.nests[0].buffer]
            if not others or [each.elements for each in others] == [group.contraction.columns]:
                return True
        return nest.buffer not in self.reduced
