"""The stages in order, from one functional ATen graph to a function that runs it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from . import progress
from .cpp import libraries
from .cpp.emit import emit_kernel as emit_cpp
from .devices import Devices, find_toolchain
from .gpu.emit import emit_kernel as emit_triton
from .graph.frozen import mark_frozen
from .graph.history import History, run_passes
from .graph.mutable_calls import write_in_place
from .graph.pipeline import Pass
from .graph.repeats import Repeats, find_repeats
from .graph.values import devices_of
from .ir.program import Call, Program
from .ir.tensor import Buffer
from .linking import build_code, replaying
from .loops.build import build_kernel
from .loops.ir import Kernel
from .loops.outer import join_outer_products
from .loops.room import check_room
from .loops.verify import verify_kernel
from .lowering.lower import lower
from .options import Options
from .planning.fusion import fuse
from .planning.in_place import reuse_in_place
from .planning.inlining import inline
from .planning.transposing import tile_transposes
from .runtime.native import NativeCode
from .runtime.plan import Capturing, LaunchPlan
from .runtime.queueing import GpuCode
from .runtime.runner import Runner, make_runner
from .scheduling.capturing import RESULTS, inspect_for_capture
from .scheduling.repeating import repeat_blocks
from .scheduling.schedule import Source, plan_launches
from .targets import Target
from .toolchain import Toolchain
from .torch_compat import disable_current_modes, unset_fake_temporarily
from .weights.freezing.prologue import Prologue
from .weights.freezing.split import split_off_prologue


@dataclass(frozen=True)
class Compilation:
    role: str  # "inference", "forward" or "backward".
    history: History
    joint: History | None  # That of the graph which held both forward and backward.
    module: GraphModule
    repeats: Repeats | None  # If so, the next three are those of its shorter graph.
    program: Program
    steps: list[Kernel | Call]
    sources: dict[Kernel, Source]
    plan: LaunchPlan
    native: NativeCode | None
    gpu: GpuCode | None
    prologue: Prologue | None
    capturing: Capturing | None
    weights: list[int]
    is_body: bool
    run: Runner  # After the graph's own inputs, it takes the prologue's results.


def compile_graph(
    module: GraphModule,
    options: Options,
    role: str,
    weights: Collection[int] = (),
    joint: History | None = None,
    later: Sequence[Pass] = (),
    is_body: bool = False,
) -> Compilation:
    """`weights` are positions among the inputs, and `later` are passes to run after the usual ones.

    A body is a branch or one round of a loop.
    """
    devices = Devices(options)
    mark_frozen(module.graph, weights if options.freeze else ())
    history = run_passes(module, options.disable, options.keep_graphs, later)
    if prologue := split_off_prologue(module) if options.freeze else None:
        inputs = len(module.graph.find_nodes(op="placeholder"))
        weights = [*weights, *range(inputs - len(prologue.results), inputs)]
    write_in_place(module.graph)
    progress.report("lowering")
    is_backward, wants_replay = role == "backward", options.mode == "reduce-overhead" and not is_body
    plan: LaunchPlan | None = None
    capturing = None
    # Reports and checks look at each block's own kernels. Only a native call can repeat a block.
    is_native = options.target != "triton" and all(x.type == "cpu" for n in module.graph.nodes for x in devices_of(n))
    may_repeat = is_native and not (options.keep_graphs or is_backward or is_body)
    if repeats := find_repeats(module, weights) if may_repeat else None:
        program, steps, sources = _make_kernels(repeats.module, devices, weights, role, repeats.copies)
        plan = repeat_blocks(plan_launches(program, steps, sources, False), repeats, program, sources)
    if plan is None:
        repeats, (program, steps, sources) = None, _make_kernels(module, devices, weights, role)
        if wants_replay and devices.triton:
            capturing = inspect_for_capture(module.graph, program, is_backward, module.meta.get(RESULTS))
        is_replayed = bool(capturing and not capturing.obstacle)
        plan = plan_launches(program, steps, sources, is_backward, is_replayed, is_body)
    progress.report("building kernels")
    native, gpu = build_code(plan, devices)
    run = replaying(make_runner(plan, program.constants, native, gpu), capturing, [*weights], devices)
    built = plan, native, gpu, prologue, capturing, [*weights], is_body, run
    return Compilation(role, history, joint, module, repeats, program, steps, sources, *built)


def plan_for_width(compilation: Compilation, vector_bytes: int) -> LaunchPlan:
    """The plan of a graph for the CPU, with its kernels written for other vectors."""
    program, sources = compilation.program, {kernel: emit_cpp(kernel, vector_bytes) for kernel in compilation.sources}
    plan = plan_launches(program, compilation.steps, sources, False, is_body=compilation.is_body)
    whole = repeat_blocks(plan, compilation.repeats, program, sources) if compilation.repeats else plan
    assert whole is not None
    return whole


def _make_kernels(
    module: GraphModule, devices: Devices, weights: Collection[int], role: str, copies: Mapping[str, int] = {}
) -> tuple[Program, list[Kernel | Call], dict[Kernel, Source]]:
    with unset_fake_temporarily(), disable_current_modes():
        program = lower(module, devices.target, weights, is_inference=role == "inference")
    on_host = [device for device, target in program.targets.items() if target.language == "cpp"]
    toolchain = find_toolchain() if on_host else None
    for step in program.steps:  # The routines build while the kernels are planned.
        if toolchain and isinstance(step, Buffer) and step.contraction and step.device in on_host:
            libraries.start_routine(toolchain, step.contraction.routine)
    steps, private = _plan_kernels(program, copies)
    check_room(module, steps)
    kernels = [step for step in steps if isinstance(step, Kernel)]
    return program, steps, {each: _emit(each, private, program.targets[each.device], toolchain) for each in kernels}


def _plan_kernels(program: Program, copies: Mapping[str, int]) -> tuple[list[Kernel | Call], set[Buffer]]:
    groups, private = fuse(tile_transposes(reuse_in_place(inline(program, copies))))
    steps = [
        group if isinstance(group, Call) else build_kernel(group, private, program.targets[group.device])
        for group in groups
    ]
    return join_outer_products([step for step in steps if isinstance(step, Call) or step.body or step.writes]), private


def _emit(kernel: Kernel, private: set[Buffer], target: Target, toolchain: Toolchain | None) -> Source:
    verify_kernel(kernel)
    if target.language == "triton":
        source = emit_triton(kernel, private)
        kernel.locals = {buffer: 0 for buffer in kernel.writes if buffer not in source.parameters}  # In registers.
        return source
    assert toolchain is not None
    return emit_cpp(kernel, toolchain.isa.vector_bytes)
