"""Moves tensors into and out of a CUDA graph's memory."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..torch_compat import copy_each, reinterpret, storage_key, storage_users
from .arena import span_of

# `_foreach_copy_` has no kernel for these on a GPU, and flash attention saves its seeds in one.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class _View(NamedTuple):
    source: int  # Among the inputs, and after those the copied memories.
    shape: Sequence[int] | None = None  # None for the source itself.
    strides: Sequence[int] = ()
    offset: int = 0


class Outputs:
    """Copies a graph's outputs to memory of their own. The copies alias each other and the inputs as they do.

    Memory that none of the first `results` outputs shows is lent, and not copied.
    """

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any], results: int | None) -> None:
        self.memories: list[Tensor] = []  # The graph's, each whole.
        tensors = {id(x): x for x in outputs if isinstance(x, Tensor)}
        self.views = [self.view(x, inputs) for x in tensors.values()]
        numbers = {key: number for number, key in enumerate(tensors)}
        self.outputs = [(numbers[id(x)], None) if isinstance(x, Tensor) else (None, x) for x in outputs]
        shown = {self.views[number].source - len(inputs) for number, _ in self.outputs[:results] if number is not None}
        self.copied = [number for number in range(len(self.memories)) if number in shown]
        self.lent = [storage_key(x.untyped_storage()) for number, x in enumerate(self.memories) if number not in shown]
        self.idle_users: list[int] | None = None

    def are_on_loan(self) -> bool:
        return self.idle_users is not None and list(map(storage_users, self.lent)) != self.idle_users

    def view(self, output: Tensor, inputs: Sequence[Any]) -> _View:
        sources = [*inputs, *self.memories]
        for position, source in enumerate(inputs):
            if source is output:
                return _View(position)
        for position, source in enumerate(sources):
            if isinstance(source, Tensor) and source.dtype == output.dtype and source.device == output.device:
                offset = (output.data_ptr() - source.data_ptr()) // output.itemsize
                if offset >= 0 and 0 < offset + span_of(output) <= span_of(source):
                    return _View(position, tuple(output.shape), output.stride(), offset)
        elements = output.untyped_storage().nbytes() // output.itemsize
        self.memories.append(reinterpret(output, (elements,), (1,), -output.storage_offset()))
        return _View(len(sources), tuple(output.shape), output.stride(), int(output.storage_offset()))

    def handed_over(self, inputs: Sequence[Any]) -> list[Any]:
        if self.idle_users is None:  # By now, the capture has let go of its own tensors.
            self.idle_users = list(map(storage_users, self.lent))
        memories = self.memories[:]
        for number in self.copied:
            memories[number] = torch.empty_like(memories[number])
        copy_all([(memories[number], self.memories[number]) for number in self.copied])
        sources = [*inputs, *memories]
        made = [
            sources[n] if shape is None else reinterpret(sources[n], shape, *rest) for n, shape, *rest in self.views
        ]
        return [value if number is None else made[number] for number, value in self.outputs]


def memory_of(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, but the memory under it can."""
    return reinterpret(tensor, (span_of(tensor),), (1,), 0) if 0 in tensor.stride() else tensor


def copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """In one launch for each type."""
    by_type: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in pairs:
        if signed := _SIGNED.get(target.dtype):
            target, source = target.view(signed), source.view(signed)
        by_type[target.dtype].append((target, source))
    for alike in by_type.values():
        copy_each([target for target, _ in alike], [source for _, source in alike])
