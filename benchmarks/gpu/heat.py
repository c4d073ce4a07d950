"""One workload's race. It has a process to itself, in which it is first prepared and later timed."""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from torchkiln.torch_ext import sparse

from .. import accuracy, contestants
from ..timing import take_turns
from ..workloads import TRAINING
from . import generation
from .workloads import ENGINE, build

MODES = ("default", "reduce-overhead")
_WARM_UP = 4  # A graph is captured and replayed within so many calls.
_steps: dict[str, Callable[[], object]] = {}


def prepare(name: str, place: str) -> dict[str, float]:
    """Compiles every contestant, and returns its error."""
    torch.backends.cudnn.allow_tf32 = False  # As for products. TF32 alone would exceed the tolerance.
    torch.set_grad_enabled(name in TRAINING)
    if name == ENGINE:
        return generation.prepare(torch.device(place), MODES, _steps)
    model, args = build(name, torch.device(place))
    dense = [each.to_dense() for each in args]  # Only kiln takes a sparse matrix.
    own = [sparse(each) if each.is_sparse_csr else each for each in args]
    _steps["eager"] = _step(model, model, dense)
    errors = {}
    for mode in MODES:
        rivals: dict[str, tuple[dict[str, Any], list[torch.Tensor]]] = {
            "inductor": ({"mode": mode}, dense),
            "kiln": ({"options": {"mode": mode, "target": "triton"}}, own),
        }
        for backend, (settings, given) in rivals.items():
            compile_: Callable[..., Any] = functools.partial(contestants.prepare, backend=backend, **settings)
            forward = compile_(model)
            step = _steps[f"{backend} {mode}"] = _step(forward, model, given)
            for _ in range(_WARM_UP if place == "cuda" else 0):
                step()
            errors[f"{backend} {mode}"] = _error(forward, compile_, model, given, dense)
    return errors


def _step(forward: Callable[..., Any], model: Callable[..., Any], args: list[torch.Tensor]) -> Callable[[], object]:
    def train() -> None:
        assert isinstance(model, nn.Module)
        model.zero_grad()  # Inductor's CUDA graphs overwrite the gradients of the step before.
        forward(*args).backward()

    return train if torch.is_grad_enabled() else functools.partial(forward, *args)


def _error(forward: Any, compile_: Any, model: Any, args: list[torch.Tensor], dense: list[torch.Tensor]) -> float:
    if torch.is_grad_enabled():
        model.zero_grad()
        steady = accuracy.without_dropout(model)
        return accuracy.training_error(compile_(steady), steady, tuple(args))
    expected = model(*(dense if isinstance(model, nn.Module) else (each.double() for each in dense)))
    pairs = zip(tree_leaves(forward(*args)), tree_leaves(expected), strict=True)
    return max(accuracy.relative_error(mine.double(), theirs.double()) for mine, theirs in pairs)


def time_steps(rounds: int) -> dict[str, list[float]]:
    def clock() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    gc.collect()
    gc.freeze()
    return take_turns(_steps, rounds, clock)
