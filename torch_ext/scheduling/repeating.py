"""From the plan of a graph with a few equal blocks to that of the whole graph, so that each block is planned once.

Somewhere in the short plan, a run of launches must be followed by the very same kernels at the very same places in the
arena, with only the next block's tensors. Whatever one such run leaves for the next, a copy of it leaves too. And all
that is carried from block to block must be stored in those runs, or it would be brought forward only a few times.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node
from torch.fx.node import map_aggregate

from ..graph.repeats import Repeats
from ..ir.program import Program
from ..loops.ir import Kernel
from ..runtime.plan import Address, Launch, LaunchPlan, PythonCall, Release, Segment, Value
from .schedule import names_in, with_releases


def repeat_blocks(plan: LaunchPlan, repeats: Repeats, program: Program, kernels: Iterable[Kernel]) -> LaunchPlan | None:
    """None where the plan does not repeat as the graph does. It is then planned whole."""
    steps = [step for step in plan.steps if not isinstance(step, Release)]
    if len(plan.segments) != 1 or not plan.native_segments:
        return None
    names = {buffer: name for name, buffer in program.buffers.items()}
    stored = [[names[buffer] for buffer in kernel.writes if buffer in names] for kernel in kernels]
    repeater, place = _Repeater(repeats, stored), steps.index(segment := plan.segments[0])
    before, after = (
        [step for step in some if isinstance(step, PythonCall)] for some in (steps[:place], steps[place + 1 :])
    )
    is_plain = all(map(repeater.is_outside, before)) and all(map(repeater.can_follow, after))
    if not is_plain or len(before) + 1 + len(after) < len(steps) or repeater.carries_unstored():
        return None
    if (launches := repeater.launches(segment.launches)) is None:
        return None
    allocate = [replace(x, name=repeater.name(x.name, by)) for x in segment.allocate for by in repeater.shifts(x.name)]
    calls = [repeater.call(each, by) for each in after for by in repeater.shifts(each.name)]
    outputs = [repeater.values(each, by) for each, by in zip(plan.outputs, repeats.output_shifts, strict=True)]
    whole = with_releases([*before, Segment(allocate, launches), *calls], keep={*program.constants, *names_in(outputs)})
    return replace(plan, steps=whole, outputs=outputs)


class _Repeater:
    def __init__(self, repeats: Repeats, stored: Sequence[Sequence[str]]) -> None:
        """`stored` has the nodes whose values each launch writes to memory."""
        self.graph, self.stored = repeats.module.graph, stored
        self.chains, self.left_out = repeats.chains, repeats.left_out
        self.places = {name: (chain, block) for chain in repeats.chains for block, name in enumerate(chain)}
        self.views = {node.name for node in repeats.module.graph.nodes if getattr(node.target, "is_view", False)}

    def carries_unstored(self) -> bool:
        """Whether some value is computed or indexed through more than two blocks, with nothing stored on the way."""
        stored, earliest = {name for names in self.stored for name in names}, dict[Node, int]()
        for node in self.graph.nodes:
            if node.op == "call_function" and node.name in self.places:
                block = self.places[node.name][1]
                reach = min([block, *(earliest[each] for each in node.all_input_nodes if each in earliest)])
                if block - reach > 1:
                    return True
                earliest |= {} if node.name in stored else {node: reach}
        return False

    def is_outside(self, step: PythonCall) -> bool:
        return self.places.keys().isdisjoint([step.name, *names_in([step.args, step.kwargs])])

    def can_follow(self, step: PythonCall) -> bool:
        """Of the blocks' own calls, only views of results can be taken for all blocks at the end."""
        blocks = {self.places[x][1] for x in (step.name, *names_in([step.args, step.kwargs])) if x in self.places}
        return step.name in self.views and len(blocks) == 1 if step.name in self.places else min(blocks, default=2) >= 2

    def shifts(self, name: str) -> Sequence[int]:
        """The second block stands for all that were left out, and the later ones for the last."""
        block = self.places[name][1] if name in self.places else 2
        return [0] if block == 0 else range(self.left_out + 1) if block == 1 else [self.left_out]

    def name(self, name: str, by: int) -> str:
        chain, block = self.places.get(name, ([name], -by))
        return chain[block + by] if block + by < len(chain) else ""

    def values(self, tree: Any, by: int) -> Any:
        return map_aggregate(tree, lambda leaf: Value(self.name(leaf.name, by)) if isinstance(leaf, Value) else leaf)

    def call(self, call: PythonCall, by: int) -> PythonCall:
        args, kwargs = self.values((call.args, call.kwargs), by)
        return PythonCall(self.name(call.name, by), call.target, list(args), dict(kwargs))

    def arguments(self, launch: Launch, by: int) -> list[Any]:
        def shifted(argument: Any) -> Any:
            is_named = isinstance(argument, Address) and argument.tensor
            return Address(self.name(argument.tensor, by), argument.offset) if is_named else argument

        return list(map(shifted, launch.arguments))

    def follows(self, first: Launch, second: Launch) -> bool:
        # `repr` tells 0.0 from -0.0.
        return first.kernel == second.kernel and repr(self.arguments(first, 1)) == repr(second.arguments)

    def windows(self, short: Sequence[Launch]) -> Iterator[tuple[int, int]]:
        """The start and length of each run of whole phases that its like follows."""
        starts = [n for n, launch in enumerate(short) if n == 0 or launch.phase != short[n - 1].phase]
        for start in starts:
            for length in (later - start for later in starts if start < later <= (len(short) + start) // 2):
                first, second = short[start : start + length], short[start + length : start + 2 * length]
                is_even = all(b.phase - a.phase == second[0].phase - first[0].phase for a, b in zip(first, second))
                if is_even and all(map(self.follows, first, second)) and self.places.keys() & _tensors(first):
                    yield start, length

    def launches(self, short: Sequence[Launch]) -> list[Launch] | None:
        start, length = next(self.windows(short), (0, 0))
        if not length:
            return None
        phases, middle = short[start + length].phase - short[start].phase, start + length
        order = [(place, 0) for place in range(middle)]
        order += [(place, by) for by in range(self.left_out) for place in range(middle, middle + length)]
        order += [(place, self.left_out) for place in range(middle, len(short))]

        def moved(launch: Launch, by: int) -> Launch:
            after = [n + by * length * (n >= start) for n in launch.after]
            return replace(launch, arguments=self.arguments(launch, by), phase=launch.phase + by * phases, after=after)

        uses = [[*_tensors([launch]), *stored] for launch, stored in zip(short, self.stored, strict=True)]
        few = Counter(name for names in uses for name in names)
        is_complete = self.is_complete(few, Counter(self.name(name, by) for place, by in order for name in uses[place]))
        return [moved(short[place], by) for place, by in order] if is_complete else None

    def is_complete(self, few: Counter[str], all_uses: Counter[str]) -> bool:
        """Whether each block's values are used as often as in the short plan, so none of its work lay elsewhere."""
        for chain in self.chains:
            uses = [few[name] for name in chain[: len(chain) - self.left_out]]
            if uses[1] != uses[2] or [all_uses[name] for name in chain] != [
                *uses[:2],
                *uses[1:2] * self.left_out,
                *uses[2:],
            ]:
                return False
        return "" not in all_uses


def _tensors(launches: Sequence[Launch]) -> list[str]:
    return [
        x.tensor for launch in launches for x in launch.arguments if isinstance(x, Address) and x.tensor is not None
    ]
