"""From a traced graph and its weights to all that running it takes: plans, machine code and packed weights."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx import GraphModule

from ..compiler import Compilation, compile_graph, plan_for_width
from ..inference import inference_passes
from ..options import Options
from ..runtime.arena import span_of
from ..runtime.plan import LaunchPlan, Release, Segment, Step
from ..runtime.serialization import to_json
from ..storage import Contents
from ..targets import Target
from ..toolchain import Toolchain
from ..torch_compat import is_plain_tensor
from .native import WIDTHS, pack_native, plan_part


class Standalone:
    """A graph compiled with its last inputs, the `weights`, frozen. They become constants of its plan."""

    def __init__(self, module: GraphModule, weights: Sequence[Tensor], settings: Options, target: Target) -> None:
        self._given = len(module.graph.find_nodes(op="placeholder")) - len(weights)
        frozen = dict(enumerate(weights, self._given))
        later = inference_passes(settings, frozen, target, are_fixed=True)
        self.compilation = compile_graph(module, settings, "inference", frozen, later=later)
        self.plan = _without_weights(self.compilation.plan, self._given)
        self.weights = _weights_of(self.compilation, self._given, weights)

    def contents(self, toolchain: Toolchain) -> Contents:
        native, parts = pack_native(toolchain, self.compilation.plan)
        for width in WIDTHS:
            plan = _without_weights(plan_for_width(self.compilation, width), self._given)
            parts[plan_part(width)] = to_json(plan).encode()
        parts["graph"] = str(self.compilation.module.graph).encode()
        layouts = {name: [str(each.dtype), each.shape, each.stride()] for name, each in self.weights.items()}
        return Contents.of({"native": native, "weights": layouts}, parts, _stored(self.weights))


def _weights_of(compilation: Compilation, given: int, weights: Sequence[Tensor]) -> dict[str, Tensor]:
    """Those that the graph still reads, with what the prologue makes of the others."""
    values = [each.detach() for each in weights]
    if prologue := compilation.prologue:
        values += prologue.compute([values[n - given] for n in prologue.positions], prologue.results).values()
    inputs = compilation.module.graph.find_nodes(op="placeholder")[given:]
    found = {node.name: value for node, value in zip(inputs, values, strict=True) if node.users}
    for name, constant in compilation.program.constants.items():
        if not is_plain_tensor(constant):
            raise ValueError(
                f"The graph's {name} cannot be exported. Control flow such as torch.cond is not supported."
            )
    return found | compilation.program.constants


def _stored(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Each as the memory under it."""
    return {
        f"weights/{name}": x if x.is_contiguous() else x.as_strided([span_of(x)], [1]) for name, x in weights.items()
    }


def _without_weights(plan: LaunchPlan, given: int) -> LaunchPlan:
    """The weights become constants, and the lines that errors name lose their folders."""
    weights = set(plan.inputs[given:])
    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, Segment):
            launches = (replace(x, line=x.line and re.sub(r"^[^:]*[/\\]", "", x.line)) for x in step.launches)
            step = replace(step, launches=list(launches))
        elif isinstance(step, Release) and not (step := Release([x for x in step.names if x not in weights])).names:
            continue
        steps.append(step)
    return replace(plan, inputs=plan.inputs[:given], steps=steps)
