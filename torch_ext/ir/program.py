"""A whole graph in index form: buffers to fill, and calls left to ATen, in an order that works."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..targets import Target
from .index import Symbol
from .tensor import Buffer, Origin, Stage


@dataclass(frozen=True)
class Name:
    """Among a call's arguments: an input, or the result of an earlier step."""

    name: str


class Binding(NamedTuple):
    """Where a symbol's value is found: an integer input, or a tensor input's size or stride."""

    source: str
    method: str | None = None
    dim: int = 0


@dataclass(eq=False)
class Call:
    """A step that Python runs. Arguments hold names and sizes where the graph held nodes."""

    name: str
    target: Callable[..., Any]
    args: Any
    kwargs: Any
    origin: Origin
    reason: str | None  # Why it was not generated; None for bookkeeping, such as taking a view.
    reads: list[Buffer] = field(default_factory=list)
    writes: list[Buffer] = field(default_factory=list)
    result: Buffer | None = None
    is_view: bool = False  # Generated code may read the result, and so the memory of `reads`, at any later time.


@dataclass(eq=False)
class Mutation:
    """A write to an input. It follows every read of the old values."""

    target: Buffer
    stage: Stage
    origin: Origin


@dataclass
class Program:
    inputs: list[str] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    bindings: dict[Symbol, Binding] = field(default_factory=dict)
    steps: list[Buffer | Call | Mutation] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    buffers: dict[str, Buffer] = field(default_factory=dict)  # Those that stand for a graph node, by its name.
    targets: dict[torch.device, Target] = field(default_factory=dict)  # For the devices that get generated code.
