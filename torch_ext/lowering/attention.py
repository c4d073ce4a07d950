"""Scaled dot-product attention and its gradients."""

import math
from collections.abc import Sequence

import torch

from ..ir.contraction import Attention, AttentionGradient, FlexAttention, TileElement
from ..ir.dtypes import HALVES
from ..ir.index import Axis, Index, dot, hint, stride_of
from ..ir.scalar import Position, Read, Scalar, select
from ..ir.tensor import Buffer, Shape, Stage, Tensor, dense_strides, domain, stage_of
from ..targets import Target
from .arithmetic import rsqrt
from .building import broadcast, converted, number, reduce
from .contractions import leave_to_library, library_reason, operands_of, require_floats, result_of
from .registry import Result, Table, Unsupported, aten
from .views import permute, reshape

lowers = Table()
_FUSED = "PyTorch's fused attention"
_FEW_KEYS, _WIDEST_HEAD, _TILE = 512, 128, 64
GPU_ATTENTION = [
    getattr(aten, f"_scaled_dot_product_{kind}_attention{way}").default
    for kind in ("flash", "efficient", "cudnn")
    for way in ("", "_backward")
]


def by_head(tensor: Tensor, batch: Index, heads: Index) -> Tensor:
    """[batch, heads or a divisor of it, position, feature] as one matrix for each head."""
    sharing = heads // tensor.shape[1]
    shape = (batch * heads, *tensor.shape[2:])
    return Tensor(shape, tensor.dtype, lambda at: tensor.at([at[0] // heads, at[0] % heads // sharing, *at[1:]]))


def _lies_in_rows(value: Scalar, column: Index) -> bool:
    """Whether the routine can read these elements in place."""
    if not isinstance(value, Read) or (buffer := value.buffer).dtype != torch.float32:
        return False
    if any(isinstance(stage.value, Read) for stage in buffer.stages):  # The planner may put its source in its place.
        return False
    if buffer.strides is None or not isinstance(column, Axis):
        return True
    return stride_of(dot(value.indices, buffer.strides), column) in (0, 1)


def _readable_mask(mask: Tensor) -> Tensor:
    """Copied in its own shape if need be. The planner would copy it for each head and query that share it."""
    stage = stage_of(mask)
    if _lies_in_rows(stage.value, stage.indices[-1]):
        return mask
    shape = tuple(size if index in stage.value.axes else 1 for size, index in zip(mask.shape, stage.indices))
    rows = stage_of(converted(Tensor(shape, mask.dtype, mask.at), torch.float32))
    return Buffer(shape, torch.float32, [rows], strides=dense_strides(shape), must_store=True).read()


def _operands(on: Target, query: Tensor, key: Tensor, mask: Tensor | None, **others: Tensor) -> dict[str, Stage]:
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    tensors = {"query": query, "key": key, **others}
    if mask is not None:
        tensors["mask"] = broadcast(_readable_mask(mask), (batch, heads, queries, keys))
    # Without AMX, ATen's attention in bfloat16 takes twice as long as ours in float32.
    suits_aten = on.has_tiles and min(hint(queries), hint(keys)) >= _FEW_KEYS
    require_floats(on, query.elements * keys * 2 if suits_aten else 0, *tensors.values())
    return operands_of(**{name: by_head(tensor, batch, heads) for name, tensor in tensors.items()})


def _factor(scale: float | None, features: Index) -> Scalar:
    return rsqrt(number(features, torch.float32)) if scale is None else number(scale, torch.float32)


def _attended(problem: Attention, query: Tensor) -> tuple[Buffer, Tensor]:
    """Heads lie side by side, as the next projection reads them. Only beside a dense query do they not, as in eager."""
    batch, heads = query.shape[:2]
    if query.whole and query.whole.strides == dense_strides(query.shape):
        result = result_of(problem)
        return result, reshape(result.read(), (batch, heads, problem.rows, problem.columns))
    axes, (matrix, row, column) = domain((problem.batches, problem.rows, problem.columns))
    stage = Stage(axes, (matrix // heads, row, matrix % heads, column), TileElement(matrix, row, column))
    shape = batch, problem.rows, heads, problem.columns
    result = Buffer(shape, problem.dtype, [stage], problem, strides=dense_strides(shape))
    return result, permute(result.read(), (0, 2, 1, 3))


def side_result(result: Buffer, shape: Shape) -> Buffer:
    assert result.contraction is not None
    side = Buffer(shape, torch.float32, beside=result, strides=dense_strides(shape))
    result.contraction.side_results.append(side)
    return side


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    out: Sequence[Result | None],
    on: Target,
) -> list[Tensor]:
    if on.has_libraries:
        return attention_on_gpu(query, key, value, is_causal, scale, out, attn_bias=attn_mask)
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    operands, factor = _operands(on, query, key, attn_mask, value=value), _factor(scale, features)
    problem = Attention(batch * heads, queries, value.shape[3], operands, keys, features, is_causal, factor)
    result, *results = _attended(problem, query)
    if out[1] is not None:
        logsumexp = side_result(result, (batch, heads, queries))
        results.append(Tensor(logsumexp.shape, torch.float32, logsumexp.read().at))
    return results


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,  # The operator's own argument: the result of the forward pass.
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    on: Target,
) -> list[Tensor]:
    leave_to_library(on, _FUSED)
    if dropout_p != 0:
        raise Unsupported("it has dropout")
    (batch, heads, queries, features), (_, key_heads, keys, _) = query.shape, key.shape
    logsumexp = reshape(logsumexp, (*logsumexp.shape, 1))
    operands = _operands(on, query, key, attn_mask, value=value, output=out, gradient=grad_out, logsumexp=logsumexp)
    factor = _factor(scale, features)
    problem = AttentionGradient(batch * heads, queries, features, operands, keys, features, is_causal, factor, heads)
    result = result_of(problem)
    problem.key_gradient = side_result(result, (batch, keys, heads, features))
    problem.value_gradient = side_result(result, (batch, keys, heads, features))

    def gathered(side: Buffer) -> Tensor:
        """Heads that share a key add up their gradients."""
        total = side.read()
        if key_heads != heads:
            total = reduce("add", reshape(total, (batch, keys, key_heads, heads // key_heads, features)), [3])
        return permute(reshape(total, (batch, keys, key_heads, features)), (0, 2, 1, 3))

    return [reshape(result.read(), query.shape), gathered(problem.key_gradient), gathered(problem.value_gradient)]


@lowers(*GPU_ATTENTION[::2])
def attention_on_gpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    out: Sequence[Result | None],
    dropout_p: float = 0,
    attn_bias: Tensor | None = None,
    **_: object,
) -> list[Tensor]:
    """Over a few keys, the libraries take longer to start than to run. They keep long sequences, and training."""
    (batch, heads, queries, features), (keys, columns) = query.shape, value.shape[2:]
    is_small = hint(keys) <= _FEW_KEYS and all(isinstance(x, int) and x <= _WIDEST_HEAD for x in (features, columns))
    # For other lengths, flash attention aligns the triangle with the last key, and the others with the first.
    is_plain = not dropout_p and (queries == keys or not is_causal) and query.dtype in (torch.float32, *HALVES)
    if not (is_small and is_plain) or any(out[1:]):
        raise Unsupported(library_reason(_FUSED))
    axes, at = domain((batch * heads, keys, queries))
    score = TileElement(at[0], at[1], at[2]) * _factor(scale, features)
    if attn_bias is not None:
        bias = by_head(broadcast(attn_bias, (batch, heads, queries, keys)), batch, heads)
        score += bias.at([at[0], at[2], at[1]])
    if is_causal:
        score = select(Position(at[1], torch.int32) <= Position(at[2], torch.int32), score, -math.inf)
    tensors = {"query": query, "key": key, "value": value}
    operands = {name: stage_of(by_head(each, batch, heads)) for name, each in tensors.items()}
    sizes = batch * heads, queries, columns, operands, keys, features
    problem = FlexAttention(*sizes, is_causal, number(1, torch.float32), _TILE, _TILE, dtype=query.dtype)
    problem.score_mod = Stage(axes, at, score)
    return [_attended(problem, query)[1]]


@lowers(*GPU_ATTENTION[1::2])
def attention_backward_on_gpu(on: Target, **_: object) -> None:
    leave_to_library(on, _FUSED)
