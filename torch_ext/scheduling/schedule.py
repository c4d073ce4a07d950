"""From kernels and calls to a launch plan: segments, phases, addresses and lifetimes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ..cpp.emit import KernelSource
from ..cpp.names import Parameter
from ..gpu.emit import TritonSource
from ..graph.nodes import leaves_in
from ..ir.dtypes import BITS
from ..ir.index import Expression, SizeText, Symbol, ceil_divide, size_text
from ..ir.program import Call, Name, Program
from ..ir.scalar import Literal
from ..ir.tensor import Buffer, dense_strides
from ..loops.ir import Kernel
from ..runtime.plan import (
    ARENA,
    Address,
    Conform,
    Launch,
    LaunchPlan,
    Layout,
    PythonCall,
    Release,
    RoutineAddress,
    Segment,
    Size,
    SizeSource,
    Step,
    Value,
)
from .lifetimes import arena_lifetimes, split_to_free
from .memory import plan_memory
from .ordering import Slot, order_in_phases, order_on_streams

Source: TypeAlias = KernelSource | TritonSource


def plan_launches(
    program: Program,
    steps: Sequence[Kernel | Call],
    sources: Mapping[Kernel, Source],
    is_backward: bool,
    is_replayed: bool = False,
    is_body: bool = False,
) -> LaunchPlan:
    """Dynamo guards a forward graph's inputs. Nothing guards a backward graph's or a body's, so those are checked."""
    runs: list[Sequence[Kernel | Call]] = []
    for _, (*alike,) in itertools.groupby(steps, key=lambda step: isinstance(step, Kernel) and step.device):
        kernels = [step for step in alike if isinstance(step, Kernel)]
        frees = kernels and is_backward and not is_replayed
        runs += split_to_free(kernels, set(program.inputs)) if frees else [alike]
    arenas = _Arenas(program, [[step for step in run if isinstance(step, Kernel)] for run in runs], is_replayed)
    read = dict.fromkeys(buffer for kernel in sources for buffer in kernel.reads)
    viewed = {buffer for step in steps if isinstance(step, Call) and step.is_view for buffer in step.reads}
    exists = {*program.inputs, *program.constants}

    called = [buffer for step in steps if isinstance(step, Call) and is_body for buffer in step.reads]
    checked = dict.fromkeys([*read, *called] if is_backward or is_body else ())
    planned: list[Step] = [Conform(_layout(buffer)) for buffer in checked if buffer.tensor in program.inputs]
    for run in runs:
        kernels = [step for step in run if isinstance(step, Kernel)]
        fresh = {b.tensor: b for kernel in kernels for b in kernel.writes if b.tensor and b.tensor not in exists}
        exists.update(fresh)
        if kernels:
            device, allocate = kernels[0].device, list(map(_layout, fresh.values()))
            allocate += [arenas.on_gpus.pop(device)] if device in arenas.on_gpus else []
            launches = [_launch(kernel, sources[kernel], arenas) for kernel in kernels]
            planned.append(Segment(allocate, launches, device if program.targets[device].has_streams else None))
        for call in (step for step in run if isinstance(step, Call)):
            exists.add(call.name)
            planned.append(PythonCall(call.name, call.target, _plain(list(call.args)), _plain(call.kwargs)))
            if call.result in read or call.result in viewed:
                assert call.result is not None
                planned.append(Conform(_layout(call.result)))

    outputs = _plain(program.outputs)
    in_arenas = {address.tensor for address in arenas.addresses.values() if address.tensor}
    return LaunchPlan(
        inputs=program.inputs,
        sizes={symbol.name: SizeSource(*binding) for symbol, binding in program.bindings.items()},
        offsets=arenas.offsets,
        arena_bytes=arenas.host_bytes,
        steps=with_releases(planned, keep={*program.constants, *names_in(outputs), *in_arenas}),
        outputs=outputs,
        kernels={each.name: each.text for each in sources.values() if isinstance(each, KernelSource)},
        gpu_kernels={each.name: each.kernel for each in sources.values() if isinstance(each, TritonSource)},
    )


class _Arenas:
    """The order of each device's kernels, and the places in its arena that this order allows."""

    def __init__(self, program: Program, segments: Sequence[Sequence[Kernel]], is_replayed: bool) -> None:
        self.slots: dict[Kernel, Slot] = {}
        self.addresses: dict[Buffer, Address] = {}
        self.offsets: dict[str, str] = {}
        self.host_bytes: SizeText = 0
        self.on_gpus: dict[torch.device, Layout] = {}
        for number, (device, target) in enumerate(program.targets.items()):
            own = [kernels for kernels in segments if kernels and kernels[0].device == device]
            if target.has_streams:
                slots, lifetimes = order_on_streams(own, is_replayed)
                name, memory = f"{ARENA}{number}", plan_memory(lifetimes, f"offset{number}_")
                if lifetimes:
                    self.on_gpus[device] = Layout(name, [memory.total_bytes], [1], torch.uint8, device)
                self.addresses |= {buffer: Address(name, place) for buffer, place in memory.places.items()}
            else:
                slots = order_in_phases(own)
                lifetimes, hosts = arena_lifetimes({kernel: slot.phase for kernel, slot in slots.items()})
                memory = plan_memory(lifetimes)
                self.host_bytes = memory.total_bytes
                for buffer in (*lifetimes, *hosts):
                    self.addresses[buffer] = Address(None, memory.places[hosts.get(buffer, buffer)])
            self.slots |= slots
            self.offsets |= memory.offsets


def _launch(kernel: Kernel, source: Source, arenas: _Arenas) -> Launch:
    def argument(parameter: Parameter) -> Address | Size | RoutineAddress | float:
        match parameter:
            case Buffer():
                return Address(parameter.tensor) if parameter.tensor else arenas.addresses[parameter]
            case Symbol():
                return Size(parameter.name)
            case Literal():
                return parameter.value
        return RoutineAddress(parameter)

    slot, arguments = arenas.slots[kernel], list(map(argument, source.parameters))
    order = slot.after, slot.phase, kernel.line, kernel.may_fault, slot.stream, slot.waits
    return Launch(source.name, arguments, size_text(kernel.work), kernel.is_parallel, *order)


def _layout(buffer: Buffer) -> Layout:
    assert buffer.tensor is not None and buffer.strides is not None
    shape, strides, dtype = buffer.shape, buffer.strides, buffer.dtype
    if dtype == BITS:
        shape, dtype = (*shape[:-1], ceil_divide(shape[-1], 8)), torch.uint8
        strides = dense_strides(shape)
    return Layout(buffer.tensor, list(map(size_text, shape)), list(map(size_text, strides)), dtype, buffer.device)


def _plain(tree: Any) -> Any:
    match tree:
        case Name(name):
            return Value(name)
        case Expression():
            return Size(size_text(tree))
        case list():
            return list(map(_plain, tree))
        case tuple():
            return tuple(map(_plain, tree))
        case dict():
            return {key: _plain(value) for key, value in tree.items()}
    return tree


def names_in(tree: Any) -> list[str]:
    return [leaf.name for leaf in leaves_in(tree) if isinstance(leaf, Value)]


def with_releases(steps: Sequence[Step], keep: set[str]) -> list[Step]:
    """Drops each tensor after its last use. Returning drops those of the last step."""
    result: list[Step] = []
    seen = set(keep)
    for step in reversed(steps):
        match step:
            case Segment():
                arguments = (each for launch in step.launches for each in launch.arguments)
                used = [each.tensor for each in arguments if isinstance(each, Address) and each.tensor]
            case PythonCall():
                used = [step.name, *names_in([step.args, step.kwargs])]
            case Conform(layout):
                used = [layout.name]
        if (last := [name for name in dict.fromkeys(used) if name not in seen]) and result:
            result.append(Release(last))
        seen.update(used)
        result.append(step)
    return result[::-1]
