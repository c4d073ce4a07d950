"""From a plan, fresh or stored, to a function that runs it."""

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from .cpp import libraries
from .devices import Devices, find_toolchain
from .options import Options
from .runtime.native import NativeCode
from .runtime.plan import Capturing, LaunchPlan
from .runtime.queueing import GpuCode, build_gpu_code
from .runtime.runner import Runner, make_runner

if TYPE_CHECKING:
    from .weights.freezing.prologue import Prologue


@dataclass(frozen=True)
class Executable:
    """All that running a compiled graph takes, but for its machine code."""

    plan: LaunchPlan
    constants: dict[str, Any]
    bodies: dict[str, "Executable"]  # Of its branches and loops. The plan takes their runners as constants too.
    prologue: "Prologue | None"
    has_host_weights: bool
    capturing: Capturing | None  # Under `reduce-overhead`, on a GPU.
    weights: list[int]  # Positions among the inputs.
    warning: str | None  # What compiling it has told the user.


class Built(NamedTuple):
    executable: Executable
    run: Runner
    is_final: bool  # Another run would make the same. Auto-tuning that ran out of time would go on.


def link(executable: Executable, options: Options) -> Runner:
    plan, devices = executable.plan, Devices(options)
    for segment in plan.segments:
        if segment.device is not None:
            devices.target(segment.device)
    if executable.warning:
        warnings.warn(executable.warning, RuntimeWarning, 2)
    constants = executable.constants | {name: link(body, options) for name, body in executable.bodies.items()}
    run = make_runner(plan, constants, *build_code(plan, devices))
    return with_prologue(executable, replaying(run, executable.capturing, executable.weights, devices))


def build_code(plan: LaunchPlan, devices: Devices) -> tuple[NativeCode | None, GpuCode | None]:
    toolchain = find_toolchain() if plan.kernels else None
    native = libraries.build(toolchain, plan.kernels, plan.routines) if toolchain else None
    return native, build_gpu_code(plan, devices.triton, devices.options.mode) if plan.gpu_kernels else None


def replaying(run: Runner, capturing: Capturing | None, weights: list[int], devices: Devices) -> Runner:
    if capturing is None or not devices.triton:
        return run
    from .runtime.replay import with_replay

    return with_replay(run, capturing, weights, devices.triton)


def with_prologue(executable: Executable, run: Runner) -> Runner:
    if not executable.prologue:
        return run
    from .weights.freezing import fingerprints

    toolchain = find_toolchain() if executable.has_host_weights else None
    library = libraries.start_routine(toolchain, fingerprints.ROUTINE).result() if toolchain else None
    return executable.prologue.before(run, fingerprints.fingerprinter_for(library))
