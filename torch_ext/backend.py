"""`torch.compile(model, backend="kiln")`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from .compiler import Compilation, compile_graph, find_toolchain
from .cpp import libraries
from .graph.decompositions import DECOMPOSITIONS
from .graph.history import History, run_passes
from .launch.runner import Runner
from .options import Options, parse_options
from .partition import partition
from .probes.check import with_checks
from .sparsity.gradients import with_sparse_gradients
from .torch_compat import GraphCompiler, capture, weight_positions


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    return compile_module(module, inputs, parse_options(options, mode))


def compile_module(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    observe: Callable[[Compilation], Runner | None] = lambda compilation: None,
) -> Callable[..., Any]:
    """Compiles a Dynamo graph.

    `observe` sees each ATen graph's compilation (a backward one when it is first run), and may return its stand-in.
    """
    if toolchain := find_toolchain():  # Nearly every model needs these, and capture leaves the other cores idle.
        for name in ("matmul", libraries.RUNNER):
            libraries.start_routine(toolchain, name)
    else:  # In ATen, our own operators are slower than those that they stand for.
        options = dataclasses.replace(options, disable=options.disable | {"shrink_saved"})

    joints: list[History] = []

    def compiler(role: str) -> GraphCompiler:
        def compile_role(graph: GraphModule) -> Runner:
            weights = () if role == "backward" else weight_positions()
            compilation = compile_graph(graph, options, role, weights, joints[-1] if joints else None)
            if options.check:
                compilation = with_checks(compilation)
            return observe(compilation) or compilation.run

        return compile_role

    def split(joint: GraphModule, joint_inputs: Sequence[Any], **settings: Any) -> tuple[GraphModule, GraphModule]:
        joints.append(run_passes(joint, options.disable, options.keep_graphs))
        return partition(joint, joint_inputs, disabled=options.disable, **settings)

    compilers = compiler("inference"), compiler("forward"), compiler("backward")
    compiled = capture(module, inputs, *compilers, split, DECOMPOSITIONS if toolchain else {})
    return with_sparse_gradients(module, compiled)
