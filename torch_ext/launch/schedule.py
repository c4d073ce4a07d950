"""From kernels and calls to a launch plan: stretches, phases, addresses and lifetimes."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from ..cpp.emit import KernelSource
from ..cpp.names import Parameter
from ..ir.dtypes import BITS
from ..ir.index import Expression, Symbol, ceil_divide
from ..ir.program import Call, Name, Program
from ..ir.scalar import Literal
from ..ir.tensor import Buffer, dense_strides
from ..loops.ir import Kernel
from .lifetimes import arena_lifetimes, split_to_free
from .memory import MemoryPlan, plan_memory, size_text
from .plan import (
    Address,
    Conform,
    Launch,
    LaunchPlan,
    Layout,
    PythonCall,
    Release,
    RoutineAddress,
    Size,
    SizeSource,
    Step,
    Stretch,
    Value,
)


def plan_launches(
    program: Program, steps: Sequence[Kernel | Call], sources: Mapping[Kernel, KernelSource], is_backward: bool
) -> LaunchPlan:
    """Dynamo guards a forward graph's inputs. Nothing guards a backward graph's, so those are checked."""
    runs: list[Sequence[Kernel | Call]] = []
    for _, (*alike,) in itertools.groupby(steps, key=lambda step: isinstance(step, Kernel)):
        kernels = [step for step in alike if isinstance(step, Kernel)]
        runs += split_to_free(kernels, set(program.inputs)) if kernels and is_backward else [alike]
    phases, after = _order([[step for step in run if isinstance(step, Kernel)] for run in runs])
    lifetimes, hosts = arena_lifetimes(phases)
    memory = plan_memory(lifetimes)
    memory.places.update({guest: memory.places[host] for guest, host in hosts.items()})
    read = dict.fromkeys(buffer for kernel in phases for buffer in kernel.reads)
    viewed = {buffer for step in steps if isinstance(step, Call) and step.is_view for buffer in step.reads}
    exists = {*program.inputs, *program.constants}

    planned: list[Step] = [Conform(_layout(b)) for b in read if is_backward and b.tensor in program.inputs]
    for run in runs:
        kernels = [step for step in run if isinstance(step, Kernel)]
        fresh = {b.tensor: b for kernel in kernels for b in kernel.writes if b.tensor and b.tensor not in exists}
        exists.update(fresh)
        if kernels:
            launches = [_launch(kernel, sources[kernel], memory, after[kernel], phases[kernel]) for kernel in kernels]
            planned.append(Stretch(list(map(_layout, fresh.values())), launches))
        for call in (step for step in run if isinstance(step, Call)):
            exists.add(call.name)
            planned.append(PythonCall(call.name, call.target, _plain(list(call.args)), _plain(call.kwargs)))
            if call.result in read or call.result in viewed:
                assert call.result is not None
                planned.append(Conform(_layout(call.result)))

    outputs = _plain(program.outputs)
    return LaunchPlan(
        inputs=program.inputs,
        sizes={symbol.name: SizeSource(*binding) for symbol, binding in program.bindings.items()},
        offsets=memory.offsets,
        arena_bytes=memory.total_bytes,
        steps=_with_releases(planned, keep={*program.constants, *_names_in(outputs)}),
        outputs=outputs,
        kernels={source.name: source.text for source in sources.values()},
    )


def _order(stretches: Sequence[Sequence[Kernel]]) -> tuple[dict[Kernel, int], dict[Kernel, list[int]]]:
    """Each kernel's phase and dependencies. A new phase starts where a kernel needs one from the current phase."""
    phases: dict[Kernel, int] = {}
    after: dict[Kernel, list[int]] = {}
    phase = 0
    for kernels in stretches:
        phase += 1
        readers: dict[Buffer, list[int]] = defaultdict(list)
        writers: dict[Buffer, list[int]] = defaultdict(list)
        checks: list[int] = []
        for position, kernel in enumerate(kernels):
            reads, writes = kernel.reads, kernel.writes
            needs = {earlier for buffer in reads for earlier in writers[buffer]}
            needs.update(earlier for buffer in writes for earlier in readers[buffer])
            if kernel.overwrites:
                needs.update(range(position))
            if kernel.writes_input:
                needs.update(checks)
            if kernel.may_fault:
                checks.append(position)
            after[kernel] = sorted(needs)
            phase += any(phases[kernels[earlier]] == phase for earlier in needs)
            phases[kernel] = phase
            for buffer in reads:
                readers[buffer].append(position)
            for buffer in writes:
                writers[buffer].append(position)
    return phases, after


def _launch(kernel: Kernel, source: KernelSource, memory: MemoryPlan, after: list[int], phase: int) -> Launch:
    def argument(parameter: Parameter) -> Address | Size | RoutineAddress | float:
        match parameter:
            case Buffer():
                return Address(parameter.tensor, memory.places.get(parameter, 0))
            case Symbol():
                return Size(parameter.name)
            case Literal():
                return parameter.value
        return RoutineAddress(parameter)

    arguments = list(map(argument, source.parameters))
    return Launch(source.name, arguments, size_text(kernel.work), kernel.is_parallel, after, phase, kernel.line)


def _layout(buffer: Buffer) -> Layout:
    assert buffer.tensor is not None and buffer.strides is not None
    shape, strides, dtype = buffer.shape, buffer.strides, buffer.dtype
    if dtype == BITS:
        shape, dtype = (*shape[:-1], ceil_divide(shape[-1], 8)), torch.uint8
        strides = dense_strides(shape)
    return Layout(buffer.tensor, list(map(size_text, shape)), list(map(size_text, strides)), dtype)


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


def _names_in(tree: Any) -> list[str]:
    names: list[str] = []
    map_aggregate(tree, lambda leaf: names.append(leaf.name) if isinstance(leaf, Value) else None)
    return names


def _with_releases(steps: Sequence[Step], keep: set[str]) -> list[Step]:
    """Drops each tensor after its last use. Returning drops those of the last step."""
    result: list[Step] = []
    seen = set(keep)
    for step in reversed(steps):
        match step:
            case Stretch():
                arguments = (each for launch in step.launches for each in launch.arguments)
                used = [each.tensor for each in arguments if isinstance(each, Address) and each.tensor]
            case PythonCall():
                used = [step.name, *_names_in([step.args, step.kwargs])]
            case Conform(layout):
                used = [layout.name]
        if (last := [name for name in dict.fromkeys(used) if name not in seen]) and result:
            result.append(Release(last))
        seen.update(used)
        result.append(step)
    return result[::-1]
