"""The way out for a call that compiled code would get wrong: the graph runs as it is."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor
from torch.fx import GraphModule, Interpreter

from ..graph.nodes import source_line
from ..runtime.autograd import Backward, Unused
from ..runtime.overlap import bytes_spanned, writes_overlap
from ..runtime.runner import Runner
from ..torch_compat import is_batched, is_in_dual_level, is_plain_tensor

NoteBreak: TypeAlias = Callable[[str, str | None], None]  # It takes the reason and the user's line.


class NeedsEager(Exception):
    """Raised while a graph is compiled, or by a call before it has had any effect. The message is the reason."""

    def __init__(self, reason: str, line: str | None = None) -> None:
        super().__init__(reason)
        self.line = line


@dataclass(frozen=True)
class InputCheck:
    """What a forward or inference graph assumes of its inputs' memory."""

    offsets: dict[int, int]  # By position, where the graph addresses the storage.
    positions: list[int]  # Of the tensors that have memory.
    written: frozenset[int]  # Places in that list.
    spans: list[int | None]  # Their bytes, where those are static.

    def before(self, run: Runner) -> Runner:
        may_overlap = bool(self.written) and len(self.positions) > 1
        if not self.offsets and not may_overlap:
            return run

        def run_checked(inputs: list[Any]) -> list[Any]:
            if any(inputs[position].storage_offset() != offset for position, offset in self.offsets.items()):
                raise NeedsEager("It addresses the storage of an input that starts at another offset than was traced.")
            if may_overlap and self._overlap([inputs[position] for position in self.positions]):
                raise NeedsEager("It writes to an input that overlaps another.")
            return run(inputs)

        return run_checked

    def _overlap(self, tensors: list[Tensor]) -> bool:
        spans = [span or bytes_spanned(tensor) for span, tensor in zip(self.spans, tensors)]
        return writes_overlap(tensors, spans, self.written)


def in_eager(module: GraphModule, cause: NeedsEager, note: NoteBreak) -> Callable[..., Any]:
    note(str(cause), cause.line or next(filter(None, map(source_line, module.graph.nodes)), None))
    return module.forward


def with_eager_fallback(module: GraphModule, run: Callable[[list[Any]], Any], note: NoteBreak) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            if is_in_dual_level():  # Dynamo has no guard on this, and compiled code would drop the tangents.
                raise NeedsEager("Forward-mode differentiation is on.")
            return run([*args])
        except NeedsEager as cause:
            forward = in_eager(module, cause, note)
        return forward(*args)

    return call


def backward_or_eager(
    compiled: Callable[[Unused], Runner], graph: Callable[[Unused], GraphModule], tangents: Sequence[int]
) -> Backward:
    """`tangents` are positions among the inputs. Batched ones have no memory that a kernel could read."""
    compiled, graph = functools.cache(compiled), functools.cache(graph)

    def run(unused: Unused, inputs: list[Any]) -> Any:
        for position in tangents:
            if is_batched(inputs[position]) or not is_plain_tensor(inputs[position]):
                return Interpreter(graph(unused)).boxed_run(inputs)
        return compiled(unused)(inputs)

    return run
