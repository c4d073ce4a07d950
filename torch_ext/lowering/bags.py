"""Embedding bags of differing lengths, as a sparse matrix times the table."""

from collections.abc import Sequence

import torch

from ..graph.passes.pool_bags import BAGS, MEAN, SUM
from ..ir.dtypes import highest
from ..ir.scalar import Checked, Fault, Scalar, apply, cast, select, within
from ..ir.tensor import Indices, Tensor
from .building import checked, filled, keep, number, read_where
from .registry import Result, Table, Unsupported
from .sparse import sparse_product

lowers = Table()


def _starts(offsets: Tensor, bags: Result, indices: Tensor) -> Tensor:
    """One for each bag, and the end of the last. They must rise from 0, and stay within the indices."""
    count = number(indices.shape[0], torch.int64)

    def offset(at: Indices, back: int) -> Scalar:
        given = cast(offsets.at([at[0] - back]), torch.int64)
        return read_where(within(at[0] - back, offsets.shape[0]), given, 0 if back else count)

    def start(at: Indices) -> Scalar:
        here, most = offset(at, 0), read_where(within(at[0], 1), number(0, torch.int64), count)
        valid = (here >= offset(at, 1)) & (here <= most)
        return Checked(cast(select(valid, here, 0), torch.int32), valid, Fault.INDEX)

    return keep(Tensor((bags.shape[0] + 1,), torch.int32, start))


@lowers(*BAGS)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: object,
    mode: int,
    sparse: object,
    per_sample_weights: Tensor | None,
    include_last_offset: object,
    out: Sequence[Result | None],
) -> list[Tensor]:
    result, *for_training = out
    if result is None or any(for_training) or mode not in (SUM, MEAN) or indices.rank != 1:
        raise Unsupported("only the sums and means of bags are generated")
    if not isinstance(weight.shape[0], int) or weight.shape[0] > highest(torch.int32):
        raise Unsupported("its table's rows may not fit 32 bits")

    def row(index: Scalar) -> tuple[Scalar, Scalar]:
        wide = cast(index, torch.int64)
        valid = (wide >= 0) & (wide < number(weight.shape[0], torch.int64))
        return cast(select(valid, wide, 0), torch.int32), valid

    starts, values = _starts(offsets, result, indices), per_sample_weights or filled(indices.shape, 1, weight.dtype)
    sums = sparse_product(values, starts, checked(indices, row, Fault.INDEX), weight, result.shape[0], result)

    def mean(at: Indices) -> Scalar:
        length = apply("maximum", starts.at([at[0] + 1]) - starts.at([at[0]]), 1)
        return sums.at(at) / cast(length, sums.at(at).dtype)

    return [sums if mode == SUM else Tensor(sums.shape, sums.dtype, mean)]
