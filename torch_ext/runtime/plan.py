"""A compiled graph as plain data. It runs without Dynamo, and without any earlier form of the graph.

A size is an integer, or Python source over the names in `LaunchPlan.sizes`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from .gpu.records import GpuKernel
from .sizes import SizeText

CPU = torch.device("cpu")
ARENA = "0arena"  # How the name of a GPU's arena starts. No node's name starts with a digit.


@dataclass(frozen=True)
class Value:
    """An input, a constant or the result of an earlier step."""

    name: str


@dataclass(frozen=True)
class Size:
    text: SizeText


@dataclass(frozen=True)
class Address:
    """Where a tensor's data starts or, with no tensor, a place in the arena. A GPU's arena is a tensor of bytes."""

    tensor: str | None
    offset: SizeText = 0


@dataclass(frozen=True)
class RoutineAddress:
    routine: str


@dataclass(frozen=True)
class Layout:
    name: str
    shape: list[SizeText]
    strides: list[SizeText]
    dtype: torch.dtype
    device: torch.device = CPU


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: list[Address | Size | RoutineAddress | float]
    work: SizeText  # By the cost model.
    is_parallel: bool  # Whether threads can share it.
    after: list[int]  # The launches of this segment that must end first.
    phase: int  # Launches of one phase are independent, and share no arena memory.
    line: str | None
    may_fault: bool = False
    stream: int = 0  # On a GPU. Stream 0 is the caller's; the others start after it, and end before it goes on.
    waits: list[int] = field(default_factory=list)  # The launches on other streams whose events it waits for.


@dataclass(frozen=True)
class Segment:
    """The kernels between two calls that Python runs, and the tensors to allocate for them."""

    allocate: list[Layout]
    launches: list[Launch]
    device: torch.device | None = None  # Where Triton kernels are queued. Without one, it is a single native call.


@dataclass(frozen=True)
class PythonCall:
    name: str
    target: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Conform:
    """Checks a tensor that generated code did not make, and copies it if its strides are not those planned for."""

    layout: Layout


@dataclass(frozen=True)
class Release:
    names: list[str]


Step: TypeAlias = Segment | PythonCall | Conform | Release


@dataclass(frozen=True)
class SizeSource:
    """An integer input, or with a method, a tensor input's `size` or `stride` along a dimension."""

    input: str
    method: str | None
    dim: int


@dataclass(frozen=True)
class LaunchPlan:
    inputs: list[str]
    sizes: dict[str, SizeSource]
    offsets: dict[str, str]  # Arena offsets that depend on sizes. Each may use the earlier ones.
    arena_bytes: SizeText
    steps: list[Step]
    outputs: list[Any]
    kernels: dict[str, str]  # C++ source, by name.
    gpu_kernels: dict[str, GpuKernel] = field(default_factory=dict)

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    @property
    def native_segments(self) -> list[Segment]:
        return [segment for segment in self.segments if segment.device is None]

    @property
    def routines(self) -> list[str]:
        arguments = (each for segment in self.segments for launch in segment.launches for each in launch.arguments)
        return list(dict.fromkeys(each.routine for each in arguments if isinstance(each, RoutineAddress)))


@dataclass(frozen=True)
class Capturing:
    """What a CUDA graph of a plan must know of its inputs, or why there can be none."""

    obstacle: str | None
    written: list[int]  # Positions among the inputs.
    numbers: list[int]
    variable: list[int]  # Tensors whose sizes or strides may differ from call to call.
    seeds: list[int]  # Those of attention's dropout, which ATen reads on the host, except in a capture.
    results: int | None  # Of a forward graph. Its further outputs are saved for the backward pass.
