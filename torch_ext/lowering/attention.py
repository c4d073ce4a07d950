"""Scaled dot-product attention and its gradients."""

from collections.abc import Sequence

import torch

from ..ir.contraction import Attention, AttentionGradient
from ..ir.index import Index
from ..ir.scalar import Scalar
from ..ir.tensor import Buffer, Shape, Stage, Tensor, dense_strides
from ..targets import Target
from .arithmetic import rsqrt
from .building import broadcast, number, reduce
from .contractions import leave_to_library, operands_of, require_floats, result_of
from .registry import Result, Table, Unsupported, aten
from .views import permute, reshape

lowers = Table()
_FUSED = "PyTorch's fused attention"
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


def _operands(on: Target, query: Tensor, key: Tensor, mask: Tensor | None, **others: Tensor) -> dict[str, Stage]:
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    tensors = {"query": query, "key": key, **others}
    if mask is not None:
        tensors["mask"] = broadcast(mask, (batch, heads, queries, keys))
    require_floats(on, query.elements * keys * 2, *tensors.values())
    return operands_of(**{name: by_head(tensor, batch, heads) for name, tensor in tensors.items()})


def _factor(scale: float | None, features: Index) -> Scalar:
    return rsqrt(number(features, torch.float32)) if scale is None else number(scale, torch.float32)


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
    leave_to_library(on, _FUSED)
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    operands, factor = _operands(on, query, key, attn_mask, value=value), _factor(scale, features)
    result = result_of(Attention(batch * heads, queries, value.shape[3], operands, keys, features, is_causal, factor))
    results = [reshape(result.read(), (batch, heads, queries, value.shape[3]))]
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


@lowers(*GPU_ATTENTION)
def cuda_attention(on: Target, **_: object) -> None:
    leave_to_library(on, _FUSED)
