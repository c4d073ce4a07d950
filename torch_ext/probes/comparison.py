"""Tells a wrong result from one that is only rounded differently."""

from collections.abc import Callable
from typing import Any

import torch

from ..torch_compat import is_plain_tensor

_TOLERANCES = {torch.float16: 2.0**-9, torch.bfloat16: 2.0**-6, torch.float32: 2e-5, torch.float64: 1e-11}
_TRIALS = 17
_SAFETY = 2  # Times the widest swing that the trials showed.


class CheckError(RuntimeError):
    """Under `options={"check": True}`: a kernel or a pass gave a result that rounding does not explain."""


def difference(actual: Any, expected: Any, retry: Callable[[int], Any]) -> str | None:
    """Describes how `actual` is wrong, if it is. `retry(trial)` computes `expected` under other rounding errors.

    No fixed tolerance suits a sum that cancels, or a comparison on the verge. The trials find such elements.
    """
    if isinstance(expected, int | float):
        return None if actual == expected or expected != expected else f"it is {actual}, where eager has {expected}"
    if not (is_plain_tensor(actual) and is_plain_tensor(expected)):
        return None
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)}, where eager has {list(expected.shape)}"
    mine, theirs = _wide(actual), _wide(expected)
    wrong = ~_same(actual, expected.to(actual.dtype))
    if not wrong.any():
        return None
    error, magnitude = (mine - theirs).abs(), theirs.abs().nan_to_num(0, 0, 0)
    # An elementary function's error near its zeros is relative to 1; a mask's huge values must not excuse the rest.
    allowed = _TOLERANCES.get(actual.dtype, 0) * (magnitude + magnitude.mean().clamp(max=1))
    if actual.is_floating_point():
        allowed += torch.finfo(actual.dtype).tiny * (1 if actual.itemsize > 2 else torch.finfo(actual.dtype).eps)
    elif not actual.is_complex():
        error.clamp_(min=1)  # Even for integers too large for a float64 to tell apart.
    wrong &= ~(error <= allowed)
    for trial in range(_TRIALS):
        if not wrong.any():
            return None
        try:
            other = retry(trial)
        except (IndexError, RuntimeError):  # A disturbed value may become an index out of range. That excuses nothing.
            continue
        if other.shape == expected.shape:
            swing = (_wide(other) - theirs).abs().nan_to_num(0, 0, 0)
            wrong &= ~(_same(actual, other.to(actual.dtype)) | (error <= allowed + _SAFETY * swing))
    return _describe(actual, expected, wrong, error) if wrong.any() else None


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left == right) | ((left != left) & (right != right))


def _describe(actual: torch.Tensor, expected: torch.Tensor, wrong: torch.Tensor, error: torch.Tensor) -> str:
    worst = error.nan_to_num(torch.inf, torch.inf).where(wrong, -1).argmax()
    at = tuple(int(index) for index in torch.unravel_index(worst, wrong.shape))
    mine, theirs = (f"{each[at].item():{'.7g' if each.is_floating_point() else ''}}" for each in (actual, expected))
    return (
        f"{int(wrong.sum()):,} of {wrong.numel():,} elements differ; the worst, at {list(at)}, "
        f"is {mine} where eager has {theirs} (off by {error[at].item():.3g})"
    )
