"""Multinomial logistic regression by Newton's method, with conjugate gradients for each step."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTY = 1.0


def loss_and_gradient(x: Tensor, y: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logs = (x @ w).log_softmax(1)
    p = logs.exp()
    return PENALTY * (w**2).sum() / 2 - (y * logs).sum(), x.T @ (p - y) + PENALTY * w, p


def hessian_times(x: Tensor, p: Tensor, v: Tensor) -> Tensor:
    """Compiled, both products share one pass over `x`."""
    q = p * (x @ v)
    return x.T @ (q - p * q.sum(1, keepdim=True)) + PENALTY * v


def fit(x: Tensor, y: Tensor, prepare: Callable = lambda function: function, iterations: int = 7) -> list[float]:
    """The objective after each iteration. `y` is one-hot."""
    evaluate, curve = prepare(loss_and_gradient), prepare(hessian_times)
    w, losses = torch.zeros(x.shape[1], y.shape[1]), []
    loss, gradient, p = evaluate(x, y, w)
    for _ in range(iterations):
        step, residual, direction = torch.zeros_like(w), -gradient, -gradient
        for _ in range(10):
            bent, squares = curve(x, p, direction), (residual**2).sum()
            size = squares / (direction * bent).sum()
            step, residual = step + size * direction, residual - size * bent
            if residual.norm() < 0.01 * gradient.norm():
                break
            direction = residual + (residual**2).sum() / squares * direction
        for _ in range(10):  # Halves the step until it helps.
            if (trial := evaluate(x, y, w + step))[0] <= loss:
                w, (loss, gradient, p) = w + step, trial
                break
            step = step / 2
        losses.append(loss.item())
    return losses


def make_data(rows: int = 200_000, features: int = 100, classes: int = 4) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.randn(rows, features)
    labels = (x @ torch.randn(features, classes) / 4).softmax(1).multinomial(1)[:, 0]
    return x, F.one_hot(labels, classes).float()


if __name__ == "__main__":
    data = make_data()
    print("eager:", fit(*data))
    print("kiln: ", fit(*data, lambda function: torch.compile(function, backend="kiln")))
