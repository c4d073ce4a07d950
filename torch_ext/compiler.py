"""The stages in order, from one functional ATen graph to a function that runs it."""

import functools
import warnings
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from .cpp import libraries
from .cpp.emit import KernelSource, emit_kernel
from .graph.history import History, run_passes
from .ir.program import Call, Program
from .ir.tensor import Buffer
from .launch.plan import LaunchPlan
from .launch.runner import Runner, make_runner
from .launch.schedule import plan_launches
from .loops.build import build_kernel
from .loops.ir import Kernel
from .loops.outer import join_outer_products
from .loops.room import check_room
from .loops.verify import verify_kernel
from .lowering.lower import lower
from .options import Options
from .planning.coalescing import coalesce
from .planning.fusion import fuse
from .planning.inlining import inline
from .planning.transposing import tile_transposes
from .toolchain import Toolchain, current_toolchain, missing_compiler_message
from .torch_compat import disable_current_modes, unset_fake_temporarily


@dataclass(frozen=True)
class Compilation:
    role: str  # "inference", "forward" or "backward".
    history: History
    joint: History | None  # That of the graph which held both forward and backward.
    module: GraphModule
    program: Program
    steps: list[Kernel | Call]
    sources: dict[Kernel, KernelSource]
    plan: LaunchPlan
    native: libraries.NativeCode | None
    run: Runner


def compile_graph(
    module: GraphModule, options: Options, role: str, weights: Collection[int] = (), joint: History | None = None
) -> Compilation:
    toolchain = find_toolchain()
    history = run_passes(module, options.disable, options.keep_graphs)
    with unset_fake_temporarily(), disable_current_modes():
        program = lower(module, weights, refusal=None if toolchain else "there is no C++ compiler")
    if toolchain:  # The routines build while the kernels are planned.
        for name in {
            step.contraction.routine for step in program.steps if isinstance(step, Buffer) and step.contraction
        }:
            libraries.start_routine(toolchain, name)

    groups, private = fuse(tile_transposes(coalesce(inline(program))), torch.get_num_threads())
    steps = [group if isinstance(group, Call) else build_kernel(group, private) for group in groups]
    steps = [step for step in steps if isinstance(step, Call) or step.body or step.writes]
    steps = join_outer_products(steps)
    check_room(module, steps)
    sources = {}
    for kernel in steps:
        if isinstance(kernel, Kernel):
            assert toolchain is not None
            verify_kernel(kernel)
            sources[kernel] = emit_kernel(kernel, toolchain.isa.vector_bytes)

    plan = plan_launches(program, steps, sources, is_backward=role == "backward")
    native = libraries.build(toolchain, plan.kernels, plan.routines) if toolchain and plan.kernels else None
    run = make_runner(plan, program.constants, native)
    return Compilation(role, history, joint, module, program, steps, sources, plan, native, run)


def find_toolchain() -> Toolchain | None:
    toolchain = current_toolchain()
    if toolchain is None:
        _warn_once(missing_compiler_message())
    return toolchain


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
