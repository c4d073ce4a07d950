"""Finds and stores plans, at two levels.

An ATen graph's key leads to its plan, which spares the passes, lowering and planning. Where a Dynamo graph's key can
cover all that tracing does, it leads to that plan too, and to the way of calling it, which also spares AOTAutograd.
"""

import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from ..capture.eager import InputCheck, NoteBreak, backward_or_eager, with_eager_fallback
from ..devices import places_of
from ..linking import Built, link
from ..options import Options
from ..runtime.autograd import Backward, Convention, Unused, with_convention
from ..runtime.runner import Runner
from ..runtime.serialization import Unstorable
from ..toolchain import current_cache
from ..torch_compat import input_names
from .entries import dumps, loads, restore_backward, storable_backward
from .graphs import record_of
from .keys import context_key, dynamo_graph_facts, key_of, values_read
from .shapes import Shapes

logger = logging.getLogger("torchkiln.cache")


class CaptureEntry(NamedTuple):
    guards: str | None  # What tracing has assumed of symbolic sizes.
    convention: Convention
    check: InputCheck
    forward: str  # The key of its plan.
    backward: str | None  # What the keys of its plans are made from.


class PlanCache:
    """For one Dynamo graph, from before it is traced."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], options: Options) -> None:
        self.module, self.options, self.places = module, options, places_of(inputs)
        self.shapes, self.cache = Shapes(inputs), current_cache()
        self.context = None if options.check else context_key(options, self.places)
        self.names = input_names(module) if options.freeze else []  # They stand in warnings.
        self.key = self._key(lambda: dynamo_graph_facts(module, inputs, options))
        if not self.shapes.are_all_inputs():
            self.key = None
        self._forward: str | None = None
        self._backward: str | None = None

    def _key(self, facts: Callable[[], Any]) -> str | None:
        try:
            return self.context and key_of(self.context, self.names, self.shapes.facts(), facts())
        except Unstorable as reason:
            logger.info("A graph has no key. %s", reason)
            return None

    def _find(self, key: str | None) -> Any:
        content = key and self.cache.find_plan(key)
        return loads(content) if content else None

    def _store(self, key: str, make: Callable[[], Any]) -> bool:
        try:
            self.cache.store_plan(key, dumps(make()))
        except Unstorable as reason:
            logger.info("A graph is not stored. %s", reason)
            return False
        return True

    def _runner(self, key: str | None, build: Callable[[], Built]) -> Runner:
        if executable := self._find(key):
            logger.info("Found the plan %s", key)
            return link(executable, self.options)
        built = build()
        if key and built.is_final:
            self._store(key, lambda: built.executable)
        return built.run

    def forward(
        self,
        role: str,
        graph: GraphModule,
        weights: Collection[int],
        frozen: Mapping[int, torch.Tensor],
        build: Callable[[], Built],
    ) -> Runner:
        values = values_read(frozen.values(), self.options)
        self._forward = self._key(lambda: [role, record_of(graph, lambda node: True), sorted(weights), values])
        return self._runner(self._forward, build)

    def backward(self, whole: GraphModule, build: Callable[[Unused], Built]) -> Callable[[Unused], Runner]:
        key = self._key(lambda: ["backward", record_of(whole, lambda node: True)])
        if key and self.key and self._store(key, lambda: storable_backward(whole)):
            self._backward = key
        return self._variants(key, build)

    def _variants(self, key: str | None, build: Callable[[Unused], Built]) -> Callable[[Unused], Runner]:
        known = self.shapes.facts()

        def runner(unused: Unused) -> Runner:
            # It is compiled late, when a later graph of the frame may have narrowed the sizes, or a mode has changed.
            learned = [each for each in self.shapes.facts() if each not in known]
            now = key and key_of(key, unused, learned, context_key(self.options, self.places))
            return self._runner(now, functools.partial(build, unused))

        return runner

    def remember_capture(self, convention: Convention, check: InputCheck) -> None:
        if self.key and self._forward and (self._backward or not convention.training) and self.shapes.are_all_inputs():
            entry = CaptureEntry(self.shapes.guards(), convention, check, self._forward, self._backward)
            self._store(self.key, lambda: entry)

    def recall_capture(
        self, build_backward: Callable[[GraphModule], Built], note_break: NoteBreak
    ) -> Callable[..., Any] | None:
        entry: CaptureEntry | None = self._find(self.key)
        if not entry or not (executable := self._find(entry.forward)):
            return None
        stored = entry.backward and self.cache.find_plan(entry.backward)  # Decoded only if a plan for it is missing.
        if (entry.backward and not stored) or not self.shapes.adopt(entry.guards):
            return None
        logger.info("Found the graph %s", self.key)
        backward: Backward | None = None
        if stored and (training := entry.convention.training):
            tangents = range(-len(training.tangents), 0)
            variant = functools.partial(restore_backward, stored, self.shapes, tangents)
            compiled = self._variants(entry.backward, lambda unused: build_backward(variant(unused)))
            backward = backward_or_eager(compiled, variant, tangents)
        run = with_convention(entry.convention, entry.check.before(link(executable, self.options)), backward)
        return with_eager_fallback(self.module, run, note_break)
