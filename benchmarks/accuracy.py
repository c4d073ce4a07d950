"""Whether a compiled workload gives eager's results."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

TOLERANCE = 1e-4


@torch.no_grad()
def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest expected magnitude; infinite for a NaN, or another shape or dtype."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    difference = (actual.double() - expected.double()).abs().max()
    error = float(difference / expected.double().abs().max()) if difference != 0 else 0.0
    return math.inf if math.isnan(error) else error


def without_dropout(model: nn.Module) -> nn.Module:
    """A copy that is still in training mode, but draws no random numbers: the compilers' streams are not eager's."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    return model


def training_error(forward: Callable[..., Tensor], model: nn.Module, args: tuple[Tensor, ...]) -> float:
    """The worse of the loss's error and the gradient's."""

    def loss_and_gradient(run: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        loss = run(*args)
        # As one vector, because some parts (a bias before a batch norm) are zero but for rounding noise.
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    return max(map(relative_error, loss_and_gradient(forward), loss_and_gradient(model)))
