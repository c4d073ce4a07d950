"""Formulas as a textbook writes them, each with its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]


def l2svm_step(y: Tensor, xw: Tensor, xd: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    out = 1 - y * (xw + step * xd)
    support = (out > 0).to(out.dtype)
    out = out * support
    return (out * y * xd).sum(), (xd * support * xd).sum()


def mlogreg_hessian_vector(x: Tensor, p: Tensor, v: Tensor) -> Tensor:
    q = p * (x @ v)
    return x.T @ (q - p * q.sum(1, keepdim=True))


def pnmf_step(x: Tensor, w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    h = h * (w.T @ (x / (w @ h + 1e-15))) / w.sum(0)[:, None]
    w = w * ((x / (w @ h + 1e-15)) @ h.T) / h.sum(1)[None, :]
    return w, h, (w @ h).sum() - (x * torch.log(w @ h + 1e-15)).sum()


def pnmf_by_hand(x: Tensor) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    """The same step with torch.sparse. The transposed matrix is made once, as `sparse` does it."""
    turned = x.t().to_sparse_csr()

    def products(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return torch.sparse.sampled_addmm(matrix, left, right.T, beta=0).values() + 1e-15

    def quotient(matrix: Tensor, left: Tensor, right: Tensor) -> Tensor:
        values = matrix.values() / products(matrix, left, right)
        indices = matrix.crow_indices(), matrix.col_indices()
        return torch.sparse_csr_tensor(*indices, values, matrix.shape, check_invariants=False)

    def step(w: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        columns = h.T.contiguous()
        columns = columns * (quotient(turned, columns, w) @ w) / w.sum(0)
        w = w * (quotient(x, w, columns) @ columns) / (totals := columns.sum(0))
        return w, columns.T, w.sum(0) @ totals - x.values() @ products(x, w, columns).log()

    return step


def counts(size: int, density: float) -> Tensor:
    """A square CSR matrix with at least one entry in every row and column."""
    index = torch.cat([torch.randint(0, size, (2, int(size * size * density))), torch.arange(size).expand(2, size)], 1)
    values = torch.randint(1, 6, (index.shape[1],)).float()
    return torch.sparse_coo_tensor(index, values, (size, size), check_invariants=False).coalesce().to_sparse_csr()


def pnmf(size: int, density: float = 0.001, rank: int = 100) -> Case:
    return pnmf_step, (counts(size, density), 0.025 * torch.rand(size, rank), 0.025 * torch.rand(rank, size))


def rand(*shapes: Any) -> tuple[Tensor, ...]:
    return tuple(map(torch.rand, shapes))


ALGEBRA: dict[str, Callable[[], Case]] = {
    "sum-xyz": lambda: (lambda x, y, z: (x * y * z).sum(), rand(*[(5000, 5000)] * 3)),
    "l2svm": lambda: (l2svm_step, (torch.randn(10**7).sign(), *rand(10**7, 10**7, ()))),
    "xt-x-v": lambda: (lambda x, v: x.T @ (x @ v), rand((500_000, 200), (200, 1))),
    "mlogreg": lambda: (mlogreg_hessian_vector, rand((500_000, 200), (500_000, 4), (200, 4))),
    "sum-wh": lambda: (lambda w, h: (w @ h).sum(), rand((5000, 100), (100, 5000))),
    "trace-xy": lambda: (lambda x, y: torch.trace(x @ y), rand((2000, 2000), (2000, 2000))),
    "chain-abv": lambda: (lambda a, b, v: a @ b @ v, rand((2000, 2000), (2000, 2000), (2000, 1))),
    "pnmf-10k": lambda: pnmf(10_000),
}
