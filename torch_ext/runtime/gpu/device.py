"""What launching needs of a device. There are two: CUDA's, and Triton's interpreter for CPU tensors."""

import linecache
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self, TypeAlias

import torch

from .records import Function, Variant

Start: TypeAlias = Callable[..., None]  # Takes a queue's handle, and then a function's pointers, sizes and floats.


class NoRoom(RuntimeError):
    """A kernel needs more shared memory than the device has."""


class Queue(Protocol):
    """A context in which the device is current. Stream 0 is the caller's."""

    handle: Any  # Of the stream in use.
    fault: int  # Only where kernels run at once.

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def switch(self, stream: int) -> None: ...
    def record(self) -> Any: ...
    def wait(self, event: Any) -> None: ...


class Device(Protocol):
    identity: str  # Devices that share it share the winners of auto-tuning.
    processors: int
    max_programs: int | None  # Where each costs so much that blocks had better be larger.
    allocate: Callable[..., torch.Tensor]  # By shape, strides and type, inside a queue.

    def queue(self) -> Queue: ...

    def prepare(self, function: Function, variant: Variant) -> None:
        """Starts compiling."""

    def load(self, function: Function, variant: Variant, programs: int) -> Start: ...

    def can_time(self) -> bool: ...

    def seconds(self, run: Callable[[], None], mode: str) -> float:
        """What `run` costs a plan in that mode. Infinite for a kernel that the device has no room for."""

    def synchronize(self) -> None: ...


def python_function(function: Function, names: Mapping[str, Any]) -> Callable[..., None]:
    """Triton reads a function's source through `inspect`, which finds it in the line cache."""
    path = f"<kiln {function.name}>"
    linecache.cache[path] = (len(function.source), None, function.source.splitlines(keepends=True), path)
    namespace = dict(names)
    exec(compile(function.source, path, "exec"), namespace)
    defined: Callable[..., None] = namespace[function.name]
    return defined
