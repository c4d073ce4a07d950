"""`torch.compile(model, backend="kiln")`."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .autotuning import inference_passes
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
    in_cpp = any(not target.is_gpu for target in targets)
    packs_masks = not on_gpu and "shrink_saved" not in options.disable  # A GPU's threads would share the bytes.

    joints: list[History] = []

    def compiler(role: str) -> GraphCompiler:
        def compile_role(graph: GraphModule) -> Runner:
            weights: Collection[int] = () if role == "backward" else weight_positions()
            weights = _trackable(weights, inputs) if options.freeze else weights
            later = inference_passes(options) if role == "inference" and in_cpp else ()
            compilation = compile_graph(graph, options, role, weights, joints[-1] if joints else None, later)
            if options.check:
                compilation = with_checks(compilation)
            run = observe(compilation) or compilation.run
            return compilation.prologue.before(run) if compilation.prologue else run

        return compile_role

    def split(joint: GraphModule, joint_inputs: Sequence[Any], **settings: Any) -> tuple[GraphModule, GraphModule]:
        if options.freeze:
            raise RuntimeError(
                "The kiln option 'freeze' is for inference, but this call records gradients. "
                "Call the model under torch.no_grad() or torch.inference_mode(), or compile it without 'freeze'."
            )
        joints.append(run_passes(joint, options.disable, options.keep_graphs))
        return partition(joint, joint_inputs, packs_masks=packs_masks, **settings)

    compilers = compiler("inference"), compiler("forward"), compiler("backward")
    compiled = capture(module, inputs, *compilers, split, DECOMPOSITIONS if targets else {})
    return with_sparse_gradients(module, compiled)


def _trackable(weights: Collection[int], inputs: Sequence[Any]) -> Collection[int]:
    """A tensor made under inference mode has no version, so nothing would tell that it had changed."""
    if not any(isinstance(each, torch.nn.Parameter) and each.is_inference() for each in inputs):
        return [n for n in weights if not (n < len(inputs) and torch.is_tensor(inputs[n]) and inputs[n].is_inference())]
    warnings.warn(
        "torchkiln cannot freeze weights that were made under torch.inference_mode(), so it reads them on each call. "
        "Make or load the model outside that mode.",
        RuntimeWarning,
        stacklevel=2,
    )
    return ()
