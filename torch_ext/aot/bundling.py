"""From a traced graph and its weights to all that running it takes: plans, machine code and packed weights."""

import json
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from ..compiler import Compilation, compile_graph, plan_for_width
from ..cpp.libraries import libraries_for
from ..graph.control_flow import compile_bodies
from ..graph.nodes import operator_name, written_nodes
from ..inference import inference_passes, options_for_bodies
from ..lowering.lower import MAY_BE_ONE
from ..options import Options
from ..runtime.arena import span_of
from ..runtime.plan import Conform, LaunchPlan, Release, Segment, Step
from ..runtime.runner import Runner, make_runner
from ..runtime.serialization import to_json
from ..storage import Contents
from ..targets import Target
from ..toolchain import Toolchain
from ..toolchain.flags import source_files
from ..torch_compat import is_plain_tensor
from .native import WIDTHS, plan_part, system


class Standalone:
    """A graph compiled with its last inputs, the `weights`, frozen. They become constants of its plan."""

    def __init__(
        self, module: GraphModule, weights: Sequence[Tensor], settings: Options, target: Target, is_body: bool = False
    ) -> None:
        self._given = len(module.graph.find_nodes(op="placeholder")) - len(weights)
        self._bodies: dict[str, Standalone] = {}
        frozen = dict(enumerate(weights, self._given))

        def compile_body(name: str, body: GraphModule, sources: Mapping[int, int]) -> Runner:
            body.meta[MAY_BE_ONE] = module.meta.get(MAY_BE_ONE, ())
            own = [frozen[source] for source in sources.values()]
            self._bodies[name] = Standalone(body, own, options_for_bodies(settings), target, is_body=True)
            return self._bodies[name].runner()

        compile_bodies(module, frozen, compile_body, passes_weights=False)
        later = inference_passes(settings, frozen, target, are_fixed=True)
        self.compilation = compile_graph(module, settings, "inference", frozen, later=later, is_body=is_body)
        self.plan = _without_weights(self.compilation.plan, self._given)
        self.weights = _weights_of(self.compilation, self._given, weights, self._bodies)

    def runner(self) -> Runner:
        constants = self.compilation.program.constants | self.weights
        return make_runner(self.plan, constants, self.compilation.native, self.compilation.gpu)

    def contents(self, toolchain: Toolchain) -> Contents:
        native, parts = _pack_native(toolchain, self.compilation.plan)
        for width in WIDTHS:
            is_built = width == toolchain.isa.vector_bytes
            plan = self.plan if is_built else _without_weights(plan_for_width(self.compilation, width), self._given)
            parts[plan_part(width)] = to_json(plan).encode()
        parts["graph"] = str(self.compilation.module.graph).encode()
        layouts = {name: [str(each.dtype), each.shape, each.stride()] for name, each in self.weights.items()}
        written = [f"weights/{node.name}" for node in written_nodes(self.compilation.module.graph.nodes)]
        manifest = {"native": native, "weights": layouts, "bodies": list(self._bodies), "written": sorted(written)}
        contents = Contents.of(manifest, parts, _stored(self.weights))
        for name, body in self._bodies.items():
            contents.add_section(f"bodies/{name}", body.contents(toolchain))
        return contents


def _pack_native(toolchain: Toolchain, plan: LaunchPlan) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What the manifest says of the code, and the file's parts."""
    libraries = libraries_for(plan.kernels, plan.routines) if plan.kernels else []
    sources = {name: path.read_text(encoding="utf-8") for name, path in source_files().items()}
    parts = {"sources": json.dumps(sources).encode()}
    for number, library in enumerate(libraries):
        parts[f"libraries/{number}"] = toolchain.binary(library.source, openmp=library.needs_openmp)
    return {"system": system(), "isa": toolchain.isa.name, "symbols": [each.symbols for each in libraries]}, parts


def _weights_of(
    compilation: Compilation, given: int, weights: Sequence[Tensor], bodies: Container[str]
) -> dict[str, Tensor]:
    """Those that the graph still reads, with what the prologue makes of the others."""
    values = [each.detach() for each in weights]
    if prologue := compilation.prologue:
        values += prologue.compute([values[n - given] for n in prologue.positions], prologue.results).values()
    inputs = compilation.module.graph.find_nodes(op="placeholder")[given:]
    found = {node.name: value for node, value in zip(inputs, values, strict=True) if node.users}
    constants = {name: each for name, each in compilation.program.constants.items() if name not in bodies}
    for name, constant in constants.items():
        if not is_plain_tensor(constant):
            users = compilation.module.graph.find_nodes(op="get_attr")
            reader = next(user for node in users if node.name == name for user in node.users)
            raise ValueError(f"{operator_name(reader.target)} cannot be exported, since it takes what is no tensor.")
    return found | constants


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
        elif isinstance(step, Release):
            step = Release([name for name in step.names if name not in weights])
        if step != Release([]) and not (isinstance(step, Conform) and step.layout.name in weights):
            steps.append(step)
    return replace(plan, inputs=plan.inputs[:given], steps=steps)
