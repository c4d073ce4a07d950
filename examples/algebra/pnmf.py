"""Poisson non-negative matrix factorization by Lee and Seung's updates. Compiled, it never forms `w @ h`."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchkiln.torch_ext import sparse

EPSILON = 1e-15


def step(x: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h = h * (w.T @ (x / (w @ h + EPSILON))) / w.sum(0)[:, None]
    w = w * ((x / (w @ h + EPSILON)) @ h.T) / h.sum(1)
    return w, h, (w @ h).sum() - (x * torch.log(w @ h + EPSILON)).sum()


def fit(x: Tensor, prepare: Callable = lambda function: function, rank: int = 8, iterations: int = 30) -> list[float]:
    """The negative log-likelihood after each iteration."""
    torch.manual_seed(0)
    w, h, losses = torch.rand(x.shape[0], rank), torch.rand(rank, x.shape[1]), []
    update = prepare(step)
    for _ in range(iterations):
        w, h, loss = update(x, w, h)
        losses.append(loss.item())
    return losses


def make_counts(rows: int = 3000, columns: int = 2000) -> Tensor:
    torch.manual_seed(1)
    return torch.poisson(torch.rand(rows, 8) ** 6 @ torch.rand(8, columns) ** 6 / 20)


if __name__ == "__main__":
    counts = make_counts()
    print("eager, dense:", fit(counts)[::5])
    print("kiln, sparse:", fit(sparse(counts), lambda function: torch.compile(function, backend="kiln"))[::5])
