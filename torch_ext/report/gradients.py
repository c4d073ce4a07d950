"""Runs a backward pass for the sake of seeing it: backward graphs are compiled only when they are first needed."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..probes.rehearsal import rehearsing


def run_backward(outputs: Any, arguments: Any) -> None:
    """No `.grad` changes, and whatever computed the arguments can still be differentiated afterwards."""
    roots = [tensor for tensor in _tensors_in(outputs) if tensor.grad_fn]
    given = [tensor for tensor in _tensors_in(arguments) if tensor.requires_grad]
    if roots:
        with rehearsing(roots):
            seeds = [torch.randn_like(root) for root in roots]
            torch.autograd.grad(roots, [*given, *_leaves(roots, given)], seeds, retain_graph=True, allow_unused=True)


def _tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        yield tree
    elif isinstance(tree, Mapping):
        yield from _tensors_in(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(tree):
        yield from _tensors_in([getattr(tree, field.name, None) for field in dataclasses.fields(tree)])


def _leaves(roots: list[torch.Tensor], given: list[torch.Tensor]) -> Iterator[torch.Tensor]:
    seen: set[Any] = {None, *(tensor.grad_fn for tensor in given)}
    pending: list[Any] = [root.grad_fn for root in roots]
    while pending:
        if (function := pending.pop()) not in seen:
            seen.add(function)
            pending += [earlier for earlier, _ in function.next_functions]
            if not function.next_functions and hasattr(function, "variable"):
                yield function.variable
