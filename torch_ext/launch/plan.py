"""A compiled graph as plain data. It runs without Dynamo, and without any earlier form of the graph.

A size is an integer, or Python source over the names in `LaunchPlan.sizes`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

SizeText: TypeAlias = int | str


@dataclass(frozen=True)
class Value:
    """An input, a constant or the result of an earlier step."""

    name: str


@dataclass(frozen=True)
class Size:
    text: SizeText


@dataclass(frozen=True)
class Address:
    """Where a tensor's data starts or, with no tensor, a place in the arena."""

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


@dataclass(frozen=True)
class Launch:
    kernel: str
    arguments: list[Address | Size | RoutineAddress | float]
    work: SizeText  # By the cost model.
    is_parallel: bool  # Whether threads can share it.
    after: list[int]  # The launches of this stretch that must end first.
    phase: int  # Launches of one phase are independent, and share no arena memory.
    line: str | None


@dataclass(frozen=True)
class Stretch:
    """One native call, and the tensors to allocate for it."""

    allocate: list[Layout]
    launches: list[Launch]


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


Step: TypeAlias = Stretch | PythonCall | Conform | Release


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
    kernels: dict[str, str]  # Source, by name.

    @property
    def stretches(self) -> list[Stretch]:
        return [step for step in self.steps if isinstance(step, Stretch)]

    @property
    def routines(self) -> list[str]:
        arguments = (each for stretch in self.stretches for launch in stretch.launches for each in launch.arguments)
        return list(dict.fromkeys(each.routine for each in arguments if isinstance(each, RoutineAddress)))
