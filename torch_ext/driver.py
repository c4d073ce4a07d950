"""Compiles one graph from Dynamo: capture, and then each ATen graph that comes of it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import GraphModule

from . import progress
from .autotuning import is_finished
from .caching.plans import PlanCache
from .capture.eager import NoteBreak
from .capture.partition import partition
from .capture.tracing import Capture, Variant
from .compiler import Compilation, compile_graph
from .devices import Devices, places_of
from .graph.control_flow import compile_bodies
from .graph.decompositions import DECOMPOSITIONS
from .graph.history import History, run_passes
from .inference import inference_passes, options_for_bodies
from .linking import Built, Executable, with_prologue
from .options import Options
from .probes.check import with_checks
from .probes.precision import summarize_weights
from .runtime.autograd import Unused
from .runtime.runner import Runner
from .scheduling.capturing import RESULTS
from .sparsity.gradients import with_sparse_gradients
from .targets import Target
from .torch_compat import input_names, real_inputs, weight_positions
from .weights.quantization.census import name_inputs
from .weights.summary import warning_about

Observe: TypeAlias = Callable[[Compilation], Runner | None]


def compile_dynamo_graph(
    module: GraphModule,
    inputs: Sequence[Any],
    options: Options,
    observe: Observe = lambda compilation: None,
    note_break: NoteBreak = lambda reason, line: None,
    plans: PlanCache | None = None,
) -> Callable[..., Any]:
    """`observe` sees each ATen graph's compilation (a backward one when it is first run), and may return its stand-in.

    `note_break` hears of each call that runs in eager after all.
    """
    builder = GraphBuilder(options, places_of(inputs), observe)

    def compile_forward(role: str, graph: GraphModule) -> Runner:
        weights: Collection[int] = weight_positions(graph, module, inputs)
        frozen: dict[int, torch.Tensor] = {}
        if options.freeze:
            name_inputs(graph, input_names(module))
        if options.freeze:  # With no generated code, there is nothing to pack weights for.
            weights = frozen = (
                weights_among(graph, module, inputs, options.quantize is not None) if builder.target else {}
            )
        build = functools.partial(builder.build, role, graph, weights, frozen)
        return plans.forward(role, graph, weights, frozen, build) if plans else build().run

    def compile_backward(whole: GraphModule, variant: Variant) -> Callable[[Unused], Runner]:
        def build(unused: Unused) -> Built:
            return builder.build("backward", variant(unused))

        return plans.backward(whole, build) if plans else lambda unused: build(unused).run

    decompositions = DECOMPOSITIONS if builder.target else {}
    capture = Capture(module, decompositions, compile_forward, builder.partition, compile_backward)
    with progress.showing("tracing"):
        compiled, inputs = capture.run(inputs, note_break), ()  # The closures must not keep this call's tensors alive.
    if plans and capture.convention and capture.check:
        plans.remember_capture(capture.convention, capture.check)
    return with_sparse_gradients(module, compiled)


class GraphBuilder:
    """Builds the ATen graphs of one Dynamo graph, whose inputs are on the devices `places`."""

    def __init__(self, options: Options, places: Collection[torch.device], observe: Observe = lambda _: None) -> None:
        found = list(map(Devices(options).target, places))
        targets = [each for each in found if isinstance(each, Target)]
        self.warning = None
        if options.quantize is not None and not targets:
            self.warning = f"torchkiln did not quantize this graph, which runs in ATen: {found[0]}."
        # Beside a GPU, what runs on the CPU is only a few scalars.
        self.target = max(targets, key=lambda each: each.has_streams, default=None)
        self.on_gpu = self.target is not None and self.target.has_streams
        # In ATen, our own operators are slower than those that they stand for.
        useless = ["shrink_saved"] * (not targets) + ["upload_scalars"] * (not self.on_gpu)
        self.options, self.observe = dataclasses.replace(options, disable=options.disable.union(useless)), observe
        self.joint: History | None = None

    def partition(self, joint: GraphModule, inputs: Sequence[Any], **settings: Any) -> tuple[GraphModule, GraphModule]:
        options = self.options
        if options.freeze:
            raise RuntimeError(
                f"The kiln option {'quantize' if options.quantize else 'freeze'!r} is for inference, but this call "
                "records gradients. Call the model under torch.no_grad() or torch.inference_mode(), or leave it out."
            )
        self.joint = run_passes(joint, options.disable, options.keep_graphs)
        packs_masks = (
            not self.on_gpu and "shrink_saved" not in options.disable
        )  # A GPU's threads would share the bytes.
        forward, backward = partition(joint, inputs, packs_masks=packs_masks, **settings)
        forward.meta[RESULTS] = settings["num_fwd_outputs"]
        return forward, backward

    def build(
        self,
        role: str,
        graph: GraphModule,
        weights: Collection[int] = (),
        frozen: Mapping[int, torch.Tensor] = {},
        is_body: bool = False,
    ) -> Built:
        """`weights` are positions among the inputs, and `frozen` has the real tensors of those that may be packed."""
        bodies: dict[str, Built] = {}

        def compile_body(name: str, body: GraphModule, sources: Mapping[int, int]) -> Runner:
            real = {position: frozen[source] for position, source in sources.items() if source in frozen}
            bodies[name] = self.build(role, body, sources.keys(), real, is_body=True)
            return bodies[name].run

        options = options_for_bodies(self.options) if is_body else self.options
        later = inference_passes(options, frozen, self.target) if role == "inference" and self.target else ()
        with progress.showing("optimizing"):
            compile_bodies(graph, weights, compile_body, passes_weights=True)
            compilation = compile_graph(graph, options, role, weights, None if is_body else self.joint, later, is_body)
        if self.warning:
            warnings.warn(self.warning, RuntimeWarning, 2)
        if options.check:
            compilation = with_checks(compilation)
        executable = Executable(
            compilation.plan,
            {name: each for name, each in compilation.program.constants.items() if name not in bodies},
            {name: each.executable for name, each in bodies.items()},
            compilation.prologue,
            not self.on_gpu and all(each.is_cpu for each in frozen.values()),
            compilation.capturing,
            compilation.weights,
            self.warning or warning_about(summarize_weights(compilation)),
        )
        is_final = is_finished(compilation.history) and all(each.is_final for each in bodies.values())
        return Built(executable, with_prologue(executable, self.observe(compilation) or compilation.run), is_final)


def weights_among(
    graph: GraphModule, module: GraphModule, inputs: Sequence[Any], required: bool
) -> dict[int, torch.Tensor]:
    """The parameters and buffers that can be frozen, by position. One made under inference mode has no version."""
    if not any(isinstance(each, torch.nn.Parameter) and each.is_inference() for each in inputs):
        real = real_inputs(graph, inputs)
        found = weight_positions(graph, module, inputs)
        return {n: real[n] for n in found if torch.is_tensor(real[n]) and not real[n].is_inference()}
    obstacle = "that were made under torch.inference_mode(). Make or load the model outside that mode"
    if required:
        raise RuntimeError(f"torchkiln cannot quantize weights {obstacle}.")
    warnings.warn(f"torchkiln cannot freeze weights {obstacle}. It reads them on each call.", RuntimeWarning, 2)
    return {}
