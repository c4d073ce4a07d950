"""The Python that queues a segment of Triton kernels. None of it waits for the device."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .faults import FAULT_BITS
from .gpu.device import Device
from .gpu.launchers import FunctionLauncher
from .gpu.products import ProductLauncher
from .gpu.records import Product
from .plan import ARENA, Address, Launch, LaunchPlan, Segment, Size, Value

Text = Callable[[Any], str]


@dataclass(frozen=True)
class GpuCode:
    devices: Mapping[torch.device, Device]
    launchers: Mapping[tuple[torch.device, str], Callable[..., None]]  # By the kernel's name.


def build_gpu_code(plan: LaunchPlan, devices: Mapping[torch.device, Device], mode: str = "default") -> GpuCode:
    """The kernels start compiling now, and each is waited for when it is first launched."""

    def launcher(at: torch.device, name: str) -> Callable[..., None]:
        if isinstance(kernel := plan.gpu_kernels[name], Product):
            return ProductLauncher(kernel, devices[at], mode)
        return FunctionLauncher(kernel, devices[at], mode)

    used = dict.fromkeys((each.device, launch.kernel) for each in plan.segments for launch in each.launches)
    return GpuCode(devices, {(at, name): launcher(at, name) for at, name in used if at is not None})


def queued_lines(segment: Segment, plan: LaunchPlan, gpu: GpuCode, text: Text) -> Iterator[str]:
    """`text` gives the source that stands for a value."""
    assert segment.device is not None
    device = gpu.devices[segment.device]
    yield f"with {text(device.queue)}() as queue:"
    for layout in segment.allocate:
        tensor = text(Value(layout.name))
        yield f" {tensor} = {text(device.allocate)}({text(layout)})"
        if layout.name.startswith(ARENA):
            yield f" {tensor}_address = {tensor}.data_ptr()"
            for dtype in _types_of_views(plan, layout.name):
                yield f" {_typed(tensor, dtype)} = {tensor}.view({text(dtype)})"
    yield from (f" {line}" for line in _launches(segment, plan, gpu, text))


def _launches(segment: Segment, plan: LaunchPlan, gpu: GpuCode, text: Text) -> Iterator[str]:
    assert segment.device is not None
    tails = {launch.stream: position for position, launch in enumerate(segment.launches) if launch.stream}
    awaited = {*tails.values(), *(other for launch in segment.launches for other in launch.waits)}
    if tails:
        yield "fork = queue.record()"
    stream, started = 0, {0}
    for position, launch in enumerate(segment.launches):
        if launch.stream != stream:
            yield f"queue.switch({(stream := launch.stream)})"
        if stream not in started and not launch.waits:
            yield "queue.wait(fork)"
        started.add(stream)
        yield from (f"queue.wait(event{other})" for other in launch.waits)
        launcher = text(gpu.launchers[segment.device, launch.kernel])
        yield f"{launcher}(queue.handle, {_arguments(launch, plan, text)})"
        if launch.may_fault:
            yield f"if queue.fault: raise exception_for({position << FAULT_BITS} + queue.fault, {text(segment)})"
        if position in awaited:
            yield f"event{position} = queue.record()"
    if stream:
        yield "queue.switch(0)"
    yield from (f"queue.wait(event{position})" for position in tails.values())


def _arguments(launch: Launch, plan: LaunchPlan, text: Text) -> str:
    addresses = [each for each in launch.arguments if isinstance(each, Address)]
    tensors = [text(Value(str(address.tensor))) for address in addresses]
    pointers = [
        f"{x}_address + {at.offset}" if _is_in_arena(at) else f"{x}.data_ptr()" for x, at in zip(tensors, addresses)
    ]
    groups = [
        pointers,
        *([text(each) for each in launch.arguments if isinstance(each, kind)] for kind in (Size, float)),
    ]
    if isinstance(product := plan.gpu_kernels[launch.kernel], Product):
        typed = zip(tensors, addresses, product.pointers)
        groups.append([_typed(x, dtype) if _is_in_arena(at) else x for x, at, dtype in typed])
    return ", ".join(f"({''.join(f'{item}, ' for item in group)})" for group in groups)


def _is_in_arena(address: Address) -> bool:
    return str(address.tensor).startswith(ARENA)


def _types_of_views(plan: LaunchPlan, arena: str) -> list[torch.dtype]:
    """Those in which matrix products see the arena."""
    found: dict[torch.dtype, None] = {}
    for launch in (launch for segment in plan.segments for launch in segment.launches):
        if isinstance(product := plan.gpu_kernels.get(launch.kernel), Product):
            pairs = zip(launch.arguments, product.pointers)
            found |= {dtype: None for each, dtype in pairs if isinstance(each, Address) and each.tensor == arena}
    return list(found)


def _typed(arena: str, dtype: object) -> str:
    """The variable that holds a view of the arena in this type."""
    return f"{arena}_{str(dtype).removeprefix('torch.')}"
