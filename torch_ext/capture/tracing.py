"""Runs AOTAutograd on Dynamo's graph, with the remedies of this package around it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule

from ..runtime.autograd import Backward, Convention, Unused, with_convention
from ..runtime.runner import Runner
from ..torch_compat import is_any_autocast_enabled, is_first_called_on_fakes, trace_to_aten
from .conventions import convention_of
from .eager import InputCheck, NeedsEager, NoteBreak, backward_or_eager, in_eager, with_eager_fallback
from .inputs import input_check, separated
from .interpolation import substitute_interpolation
from .refusals import require_accepted
from .unused_outputs import UnusedOutputs, tangent_positions, without_unused
from .writes import require_plain_writes

Variant: TypeAlias = Callable[[Unused], GraphModule]  # Makes a backward graph without the branches of unused results.


@dataclass
class Capture:
    module: GraphModule
    decompositions: Mapping[Any, Callable[..., Any]]
    compile_forward: Callable[[str, GraphModule], Runner]  # It takes the role, which is "inference" or "forward".
    partition: Callable[..., tuple[GraphModule, GraphModule]]
    compile_backward: Callable[[GraphModule, Variant], Callable[[Unused], Runner]]
    # After `run`, these say how the graph is called. Without a convention, torch's wrappers do that.
    convention: Convention | None = None
    check: InputCheck | None = None
    backward: GraphModule | None = None

    def run(self, inputs: Sequence[Any], note_break: NoteBreak) -> Callable[..., Any]:
        module, unused_outputs, forwards = self.module, UnusedOutputs(), list[Runner]()
        has_modes = torch.is_grad_enabled() or is_any_autocast_enabled()  # AOTAutograd compiles with both off.

        def compile_forward(role: str, graph: GraphModule) -> Runner:
            if role == "inference":
                require_accepted(graph.graph)
            self.check = input_check(graph.graph, module)
            self.convention = convention_of(module, inputs, graph, self.backward, has_modes)
            forwards.append(self.check.before(self.compile_forward(role, graph)))
            return forwards[-1]

        def compile_backward(graph: GraphModule) -> Runner:
            return unused_outputs.backward(graph, self._compiled_backward(graph))

        def split(joint: GraphModule, *args: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
            require_accepted(joint.graph)
            unused_outputs.note(joint)
            forward, self.backward = self.partition(joint, *args, **settings)
            return forward, self.backward

        substitute_interpolation(module)
        inference, forward = (functools.partial(compile_forward, role) for role in ("inference", "forward"))
        try:
            require_plain_writes(module)
            traced = separated(module, inputs)
            run = trace_to_aten(module, traced, inference, forward, compile_backward, split, self.decompositions)
        except NeedsEager as cause:
            return in_eager(module, cause, note_break)
        finally:
            inputs = ()  # The closures outlive this call, and must not keep its tensors alive.
        run = unused_outputs.watching(run)
        if self.convention:
            backward = self.backward and self._compiled_backward(self.backward)
            run = run if is_first_called_on_fakes() else with_convention(self.convention, forwards[-1], backward)
        return with_eager_fallback(module, run, note_break)

    def _compiled_backward(self, whole: GraphModule) -> Backward:
        tangents = tangent_positions(whole)
        variant = functools.partial(without_unused, whole, tangents)
        return backward_or_eager(self.compile_backward(whole, variant), variant, tangents)
