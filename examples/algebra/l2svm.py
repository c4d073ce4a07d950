"""A support vector machine with squared hinge loss: conjugate gradients, and Newton's method along each line."""

from collections.abc import Callable

import torch
from torch import Tensor

PENALTY = 1.0


def loss_and_descent(x: Tensor, y: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Compiled, both products share one pass over `x`."""
    scores = x @ w
    slack = (1 - y * scores).clamp(min=0)
    return ((slack**2).sum() + PENALTY * w @ w) / 2, x.T @ (slack * y) - PENALTY * w, scores


def newton_step(y: Tensor, scores: Tensor, along: Tensor, w: Tensor, direction: Tensor, size: Tensor) -> Tensor:
    slack = (1 - y * (scores + size * along)).clamp(min=0)
    slope = PENALTY * (w + size * direction) @ direction - (slack * y * along).sum()
    curvature = PENALTY * direction @ direction + (along**2 * (slack > 0)).sum()
    return size - slope / curvature


def fit(x: Tensor, y: Tensor, prepare: Callable = lambda function: function, iterations: int = 12) -> list[float]:
    """The objective after each iteration."""
    evaluate, refine = prepare(loss_and_descent), prepare(newton_step)
    w, losses = torch.zeros(x.shape[1]), []
    _, descent, scores = evaluate(x, y, w)
    direction = descent
    for _ in range(iterations):
        along, size = x @ direction, torch.zeros(())
        for _ in range(5):
            size = refine(y, scores, along, w, direction, size)
        w, before = w + size * direction, descent
        loss, descent, scores = evaluate(x, y, w)
        direction = descent + (descent @ (descent - before) / (before @ before)).clamp(min=0) * direction
        losses.append(loss.item())
    return losses


def make_data(rows: int = 200_000, features: int = 100) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.randn(rows, features) * torch.linspace(0.2, 2, features)
    return x, (x @ torch.randn(features) + 3 * torch.randn(rows)).sign()


if __name__ == "__main__":
    data = make_data()
    print("eager:", fit(*data)[::2])
    print("kiln: ", fit(*data, lambda function: torch.compile(function, backend="kiln"))[::2])
