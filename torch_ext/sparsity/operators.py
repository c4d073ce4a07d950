"""The operators that sparse formulas come down to. These functions define them, and run them uncompiled."""

from collections.abc import Sequence
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define
from ..library import kiln as kiln  # Taken from here, it is sure to hold these operators.
from .pattern import Pattern

_BLOCK_ELEMENTS = 1 << 20


class TooDense(MemoryError):
    """A formula over a sparse matrix needs a dense one that does not fit."""


def require_room(shape: Sequence[int], dtype: torch.dtype, operation: str) -> None:
    needed, free = torch.Size(shape).numel() * dtype.itemsize, psutil.virtual_memory().available
    if needed > free:
        raise TooDense(
            f"{operation} needs a dense {' x '.join(map(str, shape))} matrix, which takes {needed / 2**30:,.1f} GiB, "
            f"and {free / 2**30:,.1f} GiB are free. Only the stored entries are computed where the rest stay zero."
        )


def _one_for_each_entry(source: Tensor, *rest: Any) -> Tensor:
    return source.new_empty(rest[-1].shape)


@define("(Tensor values, Tensor[] pattern, SymInt[] size) -> Tensor", lambda values, _, size: values.new_empty(size))
def densify(values: Tensor, pattern: list[Tensor], size: list[int]) -> Tensor:
    """It takes the whole pattern, so that a graph pass can have the sparse matrix back."""
    return values.new_zeros(size).index_put_((pattern[0], pattern[1]), values)


@define("(Tensor values, Tensor[] pattern) -> Tensor", lambda values, _: values.new_empty(values.shape))
def by_columns(values: Tensor, pattern: list[Tensor]) -> Tensor:
    """The entries' values, column by column."""
    return values[Pattern(*pattern).order]


@define("(Tensor dense, Tensor rows, Tensor columns) -> Tensor", _one_for_each_entry)
def sample(dense: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """A matrix's elements at the entries. A dimension of size 1 is broadcast."""
    return dense[rows * (dense.shape[0] != 1), columns * (dense.shape[1] != 1)]


@define("(Tensor left, Tensor right, Tensor rows, Tensor columns) -> Tensor", _one_for_each_entry)
def sampled_product(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """SDDMM: `left @ right.T` at the entries."""
    block = max(1, _BLOCK_ELEMENTS // max(left.shape[1], 1))
    pairs = zip(rows.split(block), columns.split(block))
    return torch.cat([(left[some] * right[others]).sum(1, dtype=left.dtype) for some, others in pairs])


@define(
    "(Tensor values, Tensor own_rows, Tensor own_columns, Tensor rows, Tensor columns) -> Tensor", _one_for_each_entry
)
def look_up(values: Tensor, own_rows: Tensor, own_columns: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """One sparse matrix's elements at the entries of another."""
    if torch.equal(own_columns, columns) and torch.equal(own_rows, rows):
        return values.clone()
    if not len(values):
        return values.new_zeros(rows.shape)
    own, wanted = (major.long() << 32 | minor for major, minor in ((own_rows, own_columns), (rows, columns)))
    found = torch.searchsorted(own, wanted).clamp_(max=len(own) - 1)
    return values[found].masked_fill_(own[found] != wanted, 0)


@define(
    "(Tensor values, Tensor starts, Tensor columns, Tensor dense, SymInt rows) -> Tensor",
    lambda values, starts, columns, dense, rows: dense.new_empty(rows, dense.shape[1]),
)
def sparse_product(values: Tensor, starts: Tensor, columns: Tensor, dense: Tensor, rows: int) -> Tensor:
    """SpMM: a CSR matrix times a dense one."""
    result = dense.new_zeros(rows, dense.shape[1])
    if not (dense.numel() and len(values)):
        return result
    if dense.dtype in (torch.float32, torch.float64):
        weights = values.contiguous()
        return F.embedding_bag(columns, dense.contiguous(), starts[:-1], mode="sum", per_sample_weights=weights)
    wide = torch.promote_types(dense.dtype, torch.float32) if dense.is_floating_point() else dense.dtype
    terms = values[:, None].to(wide) * dense[columns]
    return result.to(wide).index_add_(0, torch.repeat_interleave(starts.diff()), terms).to(dense.dtype)
