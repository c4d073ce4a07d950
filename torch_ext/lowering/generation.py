"""Paged attention and sampling."""

import torch

from ..graph import paging, sampling
from ..graph.primitives import kiln
from ..ir.contraction import PagedAttention, Sampling
from ..ir.index import Index
from ..ir.tensor import Stage, Tensor, stage_of
from ..targets import Target
from .contractions import leave_to_library, operands_of, result_of
from .registry import Table, Unsupported
from .views import reshape

lowers = Table()
_WIDEST_ON_GPU = 256


def _matrix(tensor: Tensor) -> Tensor:
    return reshape(tensor, (1, 1, *tensor.shape)[-3:])


def _paging_operands(on: Target, cache: Tensor, table: Tensor, place: Tensor, *depths: Index) -> dict[str, Stage]:
    widest = _WIDEST_ON_GPU if on.runs_blocks else paging.MAX_FEATURES
    if not all(isinstance(depth, int) and depth <= widest for depth in depths):
        raise Unsupported(f"its heads have more than {widest} features")
    return {name: stage_of(_matrix(each)) for name, each in (("cache", cache), ("table", table), ("place", place))}


@lowers(kiln.paged_attention.default)
def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    table: Tensor,
    place: Tensor,
    sinks: Tensor | None,
    bias: Tensor | None,
    key_heads: int,
    value_depth: int,
    scale: float,
    softcap: float,
    on: Target,
) -> Tensor:
    heads, rows, depth = query.shape
    floats = {
        "query": query,
        "key": key,
        "value": value,
        "sinks": sinks and _matrix(sinks),
        "bias": bias and _matrix(bias),
    }
    operands = _paging_operands(on, cache, table, place, depth, value_depth)
    if on.runs_blocks and key and value:  # No program may read before all have written.
        del floats["key"], floats["value"]
        operands["stored"] = stage_of(_matrix(store_pages(key, value, cache, table, place, on)))
    operands |= operands_of(**{name: each for name, each in floats.items() if each})
    problem = PagedAttention(heads, rows, value_depth, operands, key_heads, depth, value_depth, scale, softcap)
    problem.distances, problem.operand_types = bias.shape[1] if bias else 0, {"cache": cache.dtype}
    return reshape(result_of(problem).read(), (heads, rows, value_depth))


@lowers(kiln.store_pages.default)
def store_pages(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, place: Tensor, on: Target) -> Tensor:
    (heads, _, depth), value_depth = key.shape, value.shape[2]
    operands = _paging_operands(on, cache, table, place, depth, value_depth) | operands_of(key=key, value=value)
    problem = PagedAttention(1, 1, 1, operands, heads, depth, value_depth, operand_types={"cache": cache.dtype})
    return reshape(result_of(problem).read(), (1,))


@lowers(kiln.sample_tokens.default)
def sample_tokens(logits: Tensor, table: Tensor, on: Target) -> Tensor:
    leave_to_library(on, "ATen's sort")
    assert logits.dtype == torch.float32
    rows, vocabulary = logits.shape
    operands = {"logits": stage_of(_matrix(logits)), "table": stage_of(_matrix(table))}
    problem = Sampling(1, rows, sampling.RESULT_COLUMNS, operands, vocabulary)
    return reshape(result_of(problem).read(), (rows, sampling.RESULT_COLUMNS))
