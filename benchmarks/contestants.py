"""A workload as each contestant runs it."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_serial_numbers = itertools.count()


class _Entry(nn.Module):
    def __init__(self, model: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Tensor) -> Tensor:
        return self.model(*args)


def prepare(model: Callable[..., Any], backend: str | None, **settings: Any) -> Callable[..., Any]:
    """`model` compiled with these arguments of `torch.compile`, or left eager.

    Dynamo keeps compiled graphs in a list on the entry function's code object, where two backends would search past
    each other's. So each compilation enters through its own copy of one function, and all share the weights.
    """
    if backend is None:
        return model
    name = f"forward_{next(_serial_numbers)}"
    forward = types.FunctionType(_Entry.forward.__code__.replace(co_name=name), globals())
    entry = type("Entry", (_Entry,), {"forward": forward})
    return torch.compile(entry(model), backend=backend, **settings)


def make_step(forward: Callable[..., Tensor], args: tuple[Tensor, ...], training: bool) -> Callable[[], object]:
    """What is timed. The caller sets the grad mode, which would otherwise be timed too."""
    if training:
        return lambda: forward(*args).backward()
    return functools.partial(forward, *args)
