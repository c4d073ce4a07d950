"""Turns a launch plan into one straight-line Python function, the least that can stand around the native calls."""

import functools
import math
import struct
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch

from ..torch_compat import empty_strided_cpu
from . import arena
from .faults import conform, exception_for
from .native import NativeCode
from .plan import Address, Conform, LaunchPlan, Layout, PythonCall, Release, Segment, Size, Value
from .queueing import GpuCode, queued_lines
from .sizes import SizeText
from .table import FIRST_TENSOR_SLOT, TableWriter, size_function, tensors_of

# It takes its inputs in a list, and empties the list so that each can be freed after its last use.
Runner: TypeAlias = Callable[[list[Any]], list[Any]]
_TABLES_KEPT = 256


def make_runner(
    plan: LaunchPlan,
    constants: Mapping[str, Any],
    native: NativeCode | None,
    gpu: GpuCode | None = None,
    owned: Collection[str] = (),
) -> Runner:
    """Nobody else holds the `owned` constants, so their memory stays where it is."""
    fixed = {name: constants[name].data_ptr() for name in owned}
    writer = _SourceWriter(plan, gpu, fixed)
    namespace = writer.namespace | {_variable(name): value for name, value in constants.items()}
    if native:
        tables = functools.lru_cache(_TABLES_KEPT)(TableWriter(plan, native.addresses, fixed))
        namespace |= {"native": native.run, "tables_for": tables}
    exec(compile(writer.source, "<kiln launch plan>", "exec"), namespace)
    runner: Runner = namespace["run"]
    weakref.finalize(runner, arena.drop_idle)  # They may have been sized for this plan alone.
    return runner


def _variable(name: str) -> str:
    return f"v_{name}"


def _sizes(sizes: Sequence[SizeText]) -> str:
    return f"({''.join(f'{size}, ' for size in sizes)})"


def _allocator(layout: Layout) -> str:
    """An expression for the function, so that a small tensor pays for no call of ours."""
    if all(isinstance(size, int) for size in layout.shape):
        is_large = math.prod(map(int, layout.shape)) * layout.dtype.itemsize >= arena.MAPPED_AFRESH
        return "allocate_large" if is_large else "allocate"
    elements = " * ".join(f"({size})" for size in layout.shape)
    return f"(allocate_large if {elements} >= {arena.MAPPED_AFRESH // layout.dtype.itemsize} else allocate)"


class _SourceWriter:
    def __init__(self, plan: LaunchPlan, gpu: GpuCode | None, fixed: Collection[str]) -> None:
        self.plan, self.gpu, self.fixed = plan, gpu, fixed
        self.namespace: dict[str, Any] = {
            "acquire": arena.acquire,
            "release": arena.release,
            "allocate": empty_strided_cpu,
            "allocate_large": arena.allocate_large,
            "conform": conform,
            "exception_for": exception_for,
            "threads": torch.get_num_threads,
        }
        self.source = "\n ".join(["def run(inputs):", *self.lines()])

    def lines(self) -> Iterator[str]:
        plan = self.plan
        yield f"[{', '.join(map(_variable, plan.inputs))}] = inputs"
        yield "inputs.clear()"
        for name, source in plan.sizes.items():
            yield f"{name} = {_variable(source.input)}" + (f".{source.method}({source.dim})" if source.method else "")
        sizes, offsets = ", ".join(plan.sizes), list(plan.offsets)
        if plan.native_segments:
            yield f"arena_bytes, tables = tables_for({sizes})"
        if self.gpu and offsets:
            offsets_for = functools.lru_cache(_TABLES_KEPT)(size_function(plan, offsets))
            yield f"[{', '.join(offsets)}] = {self.value(offsets_for)}({sizes})"
        # An exception drops the arena instead of handing it back, which is as safe.
        if plan.arena_bytes:
            yield "arena = acquire(arena_bytes)"
        numbers = iter(range(len(plan.steps)))
        for step in plan.steps:
            match step:
                case Segment(device=None):
                    yield from self.segment(step, next(numbers))
                case Segment():
                    assert self.gpu is not None
                    yield from queued_lines(step, plan, self.gpu, self.value)
                case PythonCall():
                    arguments = [
                        *map(self.value, step.args),
                        *([f"**{self.value(step.kwargs)}"] if step.kwargs else []),
                    ]
                    yield f"{_variable(step.name)} = {self.value(step.target)}({', '.join(arguments)})"
                case Conform(layout):
                    name = _variable(layout.name)
                    yield f"{name} = conform({name}, {self.layout(layout)}, {self.value(layout.device)})"
                case Release(names):
                    yield f"del {', '.join(map(_variable, names))}"
        if plan.arena_bytes:
            yield "release(arena)"
        yield f"return {self.value(plan.outputs)}"

    def segment(self, segment: Segment, number: int) -> Iterator[str]:
        for layout in segment.allocate:
            yield f"{_variable(layout.name)} = {_allocator(layout)}({self.layout(layout)})"
        tensors = tensors_of(segment, self.fixed)
        pack = self.value(struct.Struct(f"{FIRST_TENSOR_SLOT + len(tensors)}Q").pack)
        slots = [
            "0",
            "arena.address" if self.plan.arena_bytes else "0",
            *(f"{_variable(t)}.data_ptr()" for t in tensors),
        ]
        yield f"fault = native(tables[{number}], {pack}({', '.join(slots)}), threads())"
        yield f"if fault: raise exception_for(fault, {self.value(segment)})"

    def layout(self, layout: Layout) -> str:
        return f"{_sizes(layout.shape)}, {_sizes(layout.strides)}, {self.value(layout.dtype)}"

    def value(self, value: Any) -> str:
        """Whatever came from the user's program is passed as an object, and never becomes source."""
        match value:
            case Value(name):
                return _variable(name)
            case Size(text):
                return f"({text})"
            case Address(None, int(offset)):
                return f"(arena.address + {offset})"
            case Layout():
                return self.layout(value)
            case list():
                return f"[{', '.join(map(self.value, value))}]"
            case tuple():
                return f"({''.join(f'{self.value(item)}, ' for item in value)})"
            case dict():
                return f"{{{', '.join(f'{self.value(key)}: {self.value(item)}' for key, item in value.items())}}}"
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name
