"""Writes the tables that cpp/routines/threads/table.h reads: a segment's launches, at one set of sizes."""

import itertools
import struct
from array import array
from collections.abc import Callable, Container, Mapping, Sequence

from ..units import WORTH_THREADS
from .plan import Address, Launch, LaunchPlan, RoutineAddress, Segment, Size
from .sizes import SizeText

ZERO_SLOT, ARENA_SLOT, FIRST_TENSOR_SLOT = 0, 1, 2
_IN_PARTS = _BY_ADDRESS = -1
_STAGED = RoutineAddress("lstm"), RoutineAddress("paged_attention")  # They repeat, so each has a round to itself.


def tensors_of(segment: Segment, fixed: Container[str]) -> list[str]:
    """The tensors whose addresses fill the slots, in order. Those of `fixed` ones stand in the table itself."""
    arguments = (each for launch in segment.launches for each in launch.arguments)
    names = (each.tensor for each in arguments if isinstance(each, Address))
    return list(dict.fromkeys(name for name in names if name and name not in fixed))


def size_function(plan: LaunchPlan, texts: Sequence[str]) -> Callable[..., list[int]]:
    """From the values of the plan's symbols to those of `texts`, which may use its offsets too."""
    lines = [f"def evaluate({', '.join(plan.sizes)}):", *(f" {name} = {text}" for name, text in plan.offsets.items())]
    namespace: dict[str, Callable[..., list[int]]] = {}
    exec("\n".join([*lines, f" return [{', '.join(texts)}]"]), namespace)
    return namespace["evaluate"]


class TableWriter:
    """Lays the tables out once. For each new set of sizes it only fills in what depends on them."""

    def __init__(self, plan: LaunchPlan, addresses: Mapping[str, int], fixed: Mapping[str, int]) -> None:
        self._texts: dict[str, int] = {}
        self._tables = [_Table(segment, addresses, fixed, self._reference) for segment in plan.native_segments]
        self._arena = self._reference(plan.arena_bytes)
        self._evaluate = size_function(plan, list(self._texts))

    def _reference(self, size: SizeText) -> int:
        return self._texts.setdefault(str(size), len(self._texts))

    def __call__(self, *sizes: int) -> tuple[int, list[bytes]]:
        """The arena's size, and a table for each segment."""
        values = self._evaluate(*sizes)
        return values[self._arena], [table.fill(values) for table in self._tables]


def _round_of(start: tuple[Launch, int, int]) -> tuple[int, int | None]:
    launch, position, _ = start
    return launch.phase, position if any(each in _STAGED for each in launch.arguments) else None


class _Table:
    def __init__(
        self,
        segment: Segment,
        addresses: Mapping[str, int],
        fixed: Mapping[str, int],
        reference: Callable[[SizeText], int],
    ) -> None:
        slots = {name: slot for slot, name in enumerate(tensors_of(segment, fixed), FIRST_TENSOR_SLOT)}
        words = self.words = array(
            "q", [len(segment.launches), 0, max(len(each.arguments) + 1 for each in segment.launches)]
        )
        self.blanks: list[tuple[int, int]] = []
        starts: list[tuple[Launch, int, int]] = []
        for launch in segment.launches:
            starts.append((launch, len(words), reference(launch.work)))
            words.extend([addresses[launch.kernel], 0, 0, len(launch.arguments) + 1])
            for argument in *launch.arguments, Size(launch.work):
                value: SizeText
                match argument:
                    case Address(str(name)) if name in fixed:
                        slot, value = ZERO_SLOT, fixed[name]
                    case Address(tensor, offset):
                        slot, value = ARENA_SLOT if tensor is None else slots[tensor], offset
                    case Size(text):
                        slot, value = ZERO_SLOT, text
                    case RoutineAddress(routine):
                        slot, value = ZERO_SLOT, addresses[routine]
                    case _:
                        slot, [value] = _BY_ADDRESS, struct.unpack("q", struct.pack("d", argument))
                words.extend([slot, value if isinstance(value, int) else 0])
                if isinstance(value, str):
                    self.blanks.append((len(words) - 1, reference(value)))
        self.phases = [list(phase) for _, phase in itertools.groupby(starts, key=_round_of)]

    def fill(self, values: list[int]) -> bytes:
        words = self.words[:]
        for position, reference in self.blanks:
            words[position] = values[reference]
        was_threaded = False
        for number, phase in enumerate(self.phases):
            can_spread = len(phase) > 1 or phase[0][0].is_parallel
            is_threaded = can_spread and sum(values[work] for _, _, work in phase) >= WORTH_THREADS
            if is_threaded:
                words[1] = 1
                small_launches = itertools.count()  # They run side by side, each on one thread.
                for launch, start, work in phase:
                    is_shared = launch.is_parallel and values[work] * 4 >= WORTH_THREADS
                    words[start + 1] = _IN_PARTS if is_shared else next(small_launches)
            # Phases that lie in the first queue alone run in order anyway, and make one round.
            words[phase[0][1] + 2] = number > 0 and (is_threaded or was_threaded)
            was_threaded = is_threaded
        return words.tobytes()
