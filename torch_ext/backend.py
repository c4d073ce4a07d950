"""`torch.compile(model, backend="kiln")`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .compiler import Compilation, compile_graph
from .cpp import libraries
from .devices import Devices, find_toolchain
from .graph.decompositions import DECOMPOSITIONS
from .graph.history import History, run_passes
from .launch.runner import Runner
from .options import Options, parse_options
from .partition import partition
from .probes.check import with_checks
from .sparsity.gradients import with_sparse_gradients
from .targets import Target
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
    places = {each.device for each in inputs if isinstance(each, torch.Tensor)} or {torch.device("cpu")}
    targets = [each for each in map(Devices(options).target, places) if isinstance(each, Target)]
    on_gpu = any(target.is_gpu for target in targets)
    if not targets:  # In ATen, our own operators are slower than those that they stand for.
        options = dataclasses.replace(options, disable=options.disable | {"shrink_saved"})
    elif not on_gpu and (toolchain := find_toolchain()):
        for name in ("matmul", libraries.RUNNER):  # Nearly every model needs these, and capture leaves cores idle.
            libraries.start_routine(toolchain, name)
    if not on_gpu:
        options = dataclasses.replace(options, disable=options.disable | {"upload_scalars"})
    packs_masks = not on_gpu and "shrink_saved" not in options.disable  # A GPU's threads would share the bytes.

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
        return partition(joint, joint_inputs, packs_masks=packs_masks, **settings)

    compilers = compiler("inference"), compiler("forward"), compiler("backward")
    compiled = capture(module, inputs, *compilers, split, DECOMPOSITIONS if targets else {})
    return with_sparse_gradients(module, compiled)
