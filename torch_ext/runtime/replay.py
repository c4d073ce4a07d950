"""`mode="reduce-overhead"`: runs a plan by replaying a CUDA graph of it.

A graph holds addresses. An input that stays where it is, as a weight does, is read in place, and any other is copied to
a place of the graph's own. Outputs are copied out, so they outlive the next call. What a forward graph saves is only
lent to the backward pass, as long as each call finds the last loan returned.
"""

import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from ..torch_compat import has_saved_tensor_hooks
from .gpu.device import Device
from .gpu.launchers import allows_tf32
from .graph_outputs import Outputs, copy_all, memory_of
from .plan import Capturing
from .runner import Runner

logger = logging.getLogger("torchkiln.replay")

_MAX_GRAPHS = 32  # For one plan. Further sizes run without one.
_MAX_LENDERS = 2  # Each has memory of its own.
_MAX_KEYS = 4096
_MAX_CAPTURES = 4  # For one set of sizes. After that, every input but the weights is copied.


@runtime_checkable
class Graphs(Protocol):
    replaying: AbstractContextManager[Any]

    def capture(self, run: Callable[[], Any], shares_memory: bool) -> tuple[Callable[[], None], Any]: ...
    def current_stream(self) -> int: ...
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

    addresses: dict[int, int]  # Of the other inputs that have stayed where they were, by position.
    threads: set[int]  # Those that have run it. cuDNN sets itself up for each, and cannot do so during a capture.
    lends_on: int | None  # The stream on which it lends what it saves, if it does.
    captures: int = 0
    replay: Callable[[], None] | None = None
    copies: dict[int, Tensor] = field(default_factory=dict)  # Of those that have moved.
    outputs: Outputs | None = None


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
                others = ((n, x) for n, x in enumerate(inputs) if isinstance(x, Tensor) and n not in self.weights)
                places = {n: x.data_ptr() for n, x in others if x.device == self.device}
                lenders = sum(each.lends_on is not None for each in self.entries.values())
                lends = self.facts.results is not None and lenders < _MAX_LENDERS
                self.entries[key] = _Entry(
                    places, {threading.get_ident()}, self.graphs.current_stream() if lends else None
                )
            return None
        moved = [position for position, address in entry.addresses.items() if inputs[position].data_ptr() != address]
        if entry.lends_on is not None and not self.may_lend(entry):
            entry.lends_on = entry.replay = entry.outputs = None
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
            del entry.addresses[position]
        try:
            self.capture(entry, inputs)
        except RuntimeError as error:  # Nothing has run. If capturing was not the cause, the plain run raises it again.
            logger.warning("This graph runs without a CUDA graph: capturing it failed. %s", error)
            self.facts = replace(self.facts, obstacle=str(error))
            self.entries.clear()
            return None
        return entry

    def may_lend(self, entry: _Entry) -> bool:
        """The last loan must be back. On another stream, as a hook may use, the device could still be reading it."""
        is_in_order = entry.lends_on == self.graphs.current_stream() and not has_saved_tensor_hooks()
        return is_in_order and not (entry.outputs and entry.outputs.are_on_loan())

    def key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Instances of one class share a plan, and each gets graphs of its own."""
        weights = map(Tensor.data_ptr, map(inputs.__getitem__, self.weights))
        numbers = (repr(inputs[position]) for position in self.facts.numbers)
        layouts = ((inputs[position].shape, inputs[position].stride()) for position in self.facts.variable)
        return (*weights, *numbers, *layouts, allows_tf32(), torch.is_inference_mode_enabled())

    def capture(self, entry: _Entry, inputs: Sequence[Any]) -> None:
        entry.replay = entry.outputs = None
        entry.captures += 1
        entry.copies = {
            position: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=self.device)
            for position, x in enumerate(inputs)
            if isinstance(x, Tensor) and position not in entry.addresses and not self.is_fixed(position, x)
        }
        placed = [entry.copies.get(position, x) for position, x in enumerate(inputs)]
        lends = entry.lends_on is not None
        replay, outputs = self.graphs.capture(lambda: self.run(placed[:]), not lends)
        entry.replay, entry.outputs = replay, Outputs(outputs, placed, self.facts.results if lends else None)

    def is_fixed(self, position: int, tensor: Tensor) -> bool:
        return position in self.weights and tensor.device == self.device

    def replay(self, entry: _Entry, inputs: list[Any]) -> list[Any]:
        assert entry.replay and entry.outputs
        self.graphs.follow_last_replay()
        pairs = []
        for position, copy in entry.copies.items():
            if inputs[position].device == self.device:
                pairs.append((memory_of(copy), memory_of(inputs[position])))
            else:
                copy.fill_(inputs[position].item())
        copy_all(pairs)
        entry.replay()
        for position in self.facts.written:
            if position in entry.copies:
                inputs[position].copy_(entry.copies[position])
        outputs = entry.outputs.handed_over(inputs)
        inputs.clear()
        return outputs
