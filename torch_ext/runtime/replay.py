"""`mode="reduce-overhead"`: runs a plan by replaying a CUDA graph of it.

A graph holds addresses. An input that stays where it is, as a weight does, is read in place, and any other is copied to
a place of the graph's own. Outputs are copied out, so they outlive the next call.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..torch_compat import copy_each, reinterpret
from .arena import span_of
from .gpu.device import Device
from .gpu.launchers import allows_tf32
from .plan import Capturing
from .runner import Runner

logger = logging.getLogger("torchkiln.replay")

_MAX_GRAPHS = 32  # For one plan. Further sizes run without one.
_MAX_KEYS = 4096
_MAX_CAPTURES = 4  # For one set of sizes. After that, every input but the weights is copied.
# `_foreach_copy_` has no kernel for these on a GPU, and flash attention saves its seeds in one.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@runtime_checkable
class Graphs(Protocol):
    replaying: AbstractContextManager[Any]

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]: ...
    def follow_last_replay(self) -> None: ...
    def is_capturing(self) -> bool: ...


def with_replay(
    run: Runner, facts: Capturing, weights: Collection[int], devices: Mapping[torch.device, Device]
) -> Runner:
    place, device = next(iter(devices.items()))
    if not isinstance(device, Graphs):
        return run
    if facts.obstacle:
        logger.warning("This graph runs without a CUDA graph: %s.", facts.obstacle)
    return Replayer(run, facts, set(weights) - set(facts.numbers), device, place)


@dataclass
class _Entry:
    """What is known of the calls with one set of sizes and weights."""

    addresses: dict[int, int]  # Of the inputs that have stayed where they were, by position.
    threads: set[int]  # Those that have run it. cuDNN sets itself up for each, and cannot do so during a capture.
    captures: int = 0
    replay: Callable[[], None] | None = None
    copies: dict[int, Tensor] = field(default_factory=dict)  # Of the other inputs.
    outputs: "_Outputs | None" = None


class Replayer:
    def __init__(
        self,
        run: Runner,
        facts: Capturing,
        weights: Collection[int],
        graphs: Graphs,
        device: torch.device,
    ) -> None:
        self.run, self.facts, self.weights = run, facts, set(weights)
        self.graphs, self.device = graphs, device
        self.entries: dict[tuple[Any, ...], _Entry] = {}
        self.graph_count = 0

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if self.graphs.is_capturing():  # The user's own graph takes the plain run.
            return self.run(inputs)
        if not self.facts.obstacle:
            with self.graphs.replaying:
                if entry := self.entry_for(inputs):
                    return self.replay(entry, inputs)
        for position in self.facts.seeds:
            inputs[position] = inputs[position].cpu()
        return self.run(inputs)

    def entry_for(self, inputs: Sequence[Any]) -> _Entry | None:
        """One with a graph that suits the inputs. The first call gets none: it compiles and tunes."""
        key = self.key(inputs)
        entry = self.entries.get(key)
        if entry is None:
            if len(self.entries) < _MAX_KEYS:
                places = {
                    n: x.data_ptr() for n, x in enumerate(inputs) if isinstance(x, Tensor) and x.device == self.device
                }
                self.entries[key] = _Entry(places, {threading.get_ident()})
            return None
        moved = [position for position, address in entry.addresses.items() if inputs[position].data_ptr() != address]
        if entry.replay and not moved:
            return entry
        if threading.get_ident() not in entry.threads:
            entry.threads.add(threading.get_ident())
            return None
        if not entry.captures:
            if self.graph_count >= _MAX_GRAPHS:
                return None
            self.graph_count += 1
        for position in list(entry.addresses) if entry.captures >= _MAX_CAPTURES else moved:
            if position not in self.weights:
                del entry.addresses[position]
        try:
            self.capture(entry, inputs)
        except RuntimeError as error:  # Nothing has run. If capturing was not the cause, the plain run raises it again.
            logger.warning("This graph runs without a CUDA graph: capturing it failed. %s", error)
            self.facts = replace(self.facts, obstacle=str(error))
            self.entries.clear()
            return None
        return entry

    def key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Instances of one class share a plan, and each gets graphs of its own."""
        weights = (inputs[position].data_ptr() for position in self.weights)
        numbers = (repr(inputs[position]) for position in self.facts.numbers)
        layouts = ((inputs[position].shape, inputs[position].stride()) for position in self.facts.variable)
        return (*weights, *numbers, *layouts, allows_tf32(), torch.is_inference_mode_enabled())

    def capture(self, entry: _Entry, inputs: Sequence[Any]) -> None:
        entry.replay = entry.outputs = None
        entry.captures += 1
        entry.copies = {
            position: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self.device)
            for position, x in enumerate(inputs)
            if isinstance(x, Tensor) and position not in entry.addresses
        }
        placed = [entry.copies.get(position, x) for position, x in enumerate(inputs)]
        replay, outputs = self.graphs.capture(lambda: self.run(placed[:]))
        entry.replay, entry.outputs = replay, _Outputs(outputs, placed)

    def replay(self, entry: _Entry, inputs: list[Any]) -> list[Any]:
        assert entry.replay and entry.outputs
        self.graphs.follow_last_replay()
        pairs = []
        for position, copy in entry.copies.items():
            if inputs[position].device == self.device:
                pairs.append((_memory_of(copy), _memory_of(inputs[position])))
            else:
                copy.fill_(inputs[position].item())
        _copy_all(pairs)
        entry.replay()
        for position in self.facts.written:
            if position in entry.copies:
                inputs[position].copy_(entry.copies[position])
        outputs = entry.outputs.copied(inputs)
        inputs.clear()
        return outputs


class _View(NamedTuple):
    source: int  # Among the inputs, and after those the copied memories.
    shape: Sequence[int] | None = None  # None for the source itself.
    strides: Sequence[int] = ()
    offset: int = 0


class _Outputs:
    """Copies a graph's outputs to memory of their own. The copies alias each other and the inputs as they do."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.memories: list[Tensor] = []  # The graph's, each to be copied whole.
        tensors = {id(x): x for x in outputs if isinstance(x, Tensor)}
        self.views = [self.view(x, inputs) for x in tensors.values()]
        numbers = {key: number for number, key in enumerate(tensors)}
        self.outputs = [(numbers[id(x)], None) if isinstance(x, Tensor) else (None, x) for x in outputs]

    def view(self, output: Tensor, inputs: Sequence[Any]) -> _View:
        sources = [*inputs, *self.memories]
        for position, source in enumerate(sources):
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

    def copied(self, inputs: Sequence[Any]) -> list[Any]:
        memories = list(map(torch.empty_like, self.memories))
        _copy_all(list(zip(memories, self.memories)))
        sources = [*inputs, *memories]
        made = [
            sources[n] if shape is None else reinterpret(sources[n], shape, *rest) for n, shape, *rest in self.views
        ]
        return [value if number is None else made[number] for number, value in self.outputs]


def _memory_of(tensor: Tensor) -> Tensor:
    """An expanded tensor cannot be written to, but the memory under it can."""
    return reinterpret(tensor, (span_of(tensor),), (1,), 0) if 0 in tensor.stride() else tensor


def _copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """In one launch for each type."""
    by_type: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in pairs:
        if signed := _SIGNED.get(target.dtype):
            target, source = target.view(signed), source.view(signed)
        by_type[target.dtype].append((target, source))
    for alike in by_type.values():
        copy_each([target for target, _ in alike], [source for _, source in alike])
