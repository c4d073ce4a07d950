"""Operators that capture takes apart, so that the partitioner and the passes can see their pieces.

Every other operator stays whole until it is lowered. Each function may decline with NotImplemented.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from . import volumes
from .passes.pool_bags import MEAN, SUM
from .primitives import kiln

aten = torch.ops.aten
SEED_RANGE = (-(2**63), 2**63 - 1)
_PADDING_MASK = 1


def is_seed(node: Node) -> bool:
    return node.target is aten.randint.low and any(user.target is kiln.uniform.default for user in node.users)


def _uniform_like(x: Tensor) -> Tensor:
    """Numbers are drawn in memory order, so that a kernel's neighbouring lanes have neighbouring counters."""
    order = x.dim_order()
    draws = kiln.uniform(aten.randint.low(*SEED_RANGE, [], device=x.device), [x.shape[dim] for dim in order])
    return draws.permute([order.index(dim) for dim in range(x.dim())])


def _is_compiled(x: Tensor) -> bool:
    return x.is_cpu or x.is_cuda


def _takes_draws(x: Tensor) -> bool:
    return _is_compiled(x) and x.layout == torch.strided and x.dtype.is_floating_point and x.dtype.itemsize > 1


def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not _takes_draws(x) or not isinstance(p, float) or not 0 < p < 1:
        return NotImplemented
    kept = _uniform_like(x) >= p
    return x * kept * (1 / (1 - p)), kept


def native_dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Any:
    return grad * mask * scale


def bernoulli(x: Tensor, p: float, *, generator: torch.Generator | None = None) -> Any:
    if generator is not None or not _takes_draws(x) or not isinstance(p, float) or not 0 <= p <= 1:
        return NotImplemented
    return (_uniform_like(x) < p).to(x.dtype)


def threshold_backward(grad: Tensor, x: Tensor, threshold: float) -> Any:
    """The mask is then a value of its own, which is smaller to save than `x`."""
    if not _is_compiled(x) or x.dtype != grad.dtype or threshold != 0:
        return NotImplemented
    return torch.where(x <= threshold, 0, grad)


def zero(x: Tensor) -> Any:
    """Tracing would make the result of `zero_` contiguous, whatever the strides of its tensor."""
    return torch.zeros_like(x) if x.layout == torch.strided else NotImplemented


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """A scatter of ones. With no range given, eager takes it from the data."""
    if (
        not x.is_cpu
        or x.dtype not in (torch.float32, torch.float64)
        or not -math.inf < min < max < math.inf
        or bins < 1
    ):
        return NotImplemented
    x, (low, high) = x.flatten(), (torch.full((), end, dtype=x.dtype) for end in (min, max))
    is_inside = (x >= low) & (x <= high)
    places = ((x.where(is_inside, low) - low) * bins / (high - low)).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, places, is_inside.to(x.dtype))


def native_group_norm(x: Tensor, *rest: Any) -> Any:
    """On a CPU eager keeps channels last, and the tracer does not know it. Both copies are fused away."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if layout is None or not x.is_cpu or x.is_contiguous() or not x.is_contiguous(memory_format=layout):
        return NotImplemented
    result, *statistics = aten.native_group_norm(x.contiguous(), *rest)
    return result.contiguous(memory_format=layout), *statistics


def encoder_layer(x: Tensor, width: int, heads: int, *parameters: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference. Its linear layers can then be frozen."""
    if x.is_nested or not _is_compiled(x):
        return NotImplemented
    projections, (use_gelu, norm_first, eps), rest = parameters[:4], parameters[4:7], parameters[7:]
    norms, widen, narrow = (rest[:2], rest[2:4]), rest[4:6], rest[6:8]
    mask, mask_type = (*rest[8:], None, None)[:2]

    def attend(tokens: Tensor) -> Tensor:
        query, key, value = F.linear(tokens, *projections[:2]).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        if mask is None:
            mixed = F.scaled_dot_product_attention(query, key, value)
        else:  # Any number but zero hides a key, and a query that sees none gives NaN.
            sees = (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
            mixed = F.scaled_dot_product_attention(query, key, value, sees)
            mixed = mixed.where(sees.any(-1, keepdim=True), torch.nan)
        return F.linear(mixed.transpose(1, 2).flatten(2), *projections[2:])

    def feed_forward(tokens: Tensor) -> Tensor:
        hidden = F.linear(tokens, *widen)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *narrow)

    for block, (weight, bias) in zip((attend, feed_forward), norms):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x.contiguous()


def _gradient_by_index(grad: Tensor, indices: Tensor, offsets: Tensor, padding: int, is_mean: bool) -> Tensor:
    """Of each looked-up row. It needs none of the tables that eager's forward pass makes for it."""
    count, bags = indices.shape[0], grad.shape[0]
    starts = offsets.new_zeros(count + 1).index_add(0, offsets, torch.ones_like(offsets))
    bag = starts[:count].cumsum(0) - 1
    counts = (indices != padding) & (bag < bags)  # Indices may go on past the last offset.
    bag = bag.clamp(max=bags - 1)
    if is_mean:
        grad = grad / grad.new_zeros(bags).index_add(0, bag, counts.to(grad.dtype)).clamp(min=1)[:, None]
    return grad[bag].where(counts[:, None], 0)


def _takes_bags(grad: Tensor, indices: Tensor, mode: int) -> bool:
    is_full = grad.shape[0] > 0 and indices.shape[0] > 0
    return grad.is_cpu and grad.dtype in (torch.float32, torch.float64) and mode in (SUM, MEAN) and bool(is_full)


def embedding_bag_backward(grad: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Any:
    (rows, scales_by_frequency, mode, is_sparse, weights), padding = rest[3:8], rest[8] if rest[8:] else -1
    if is_sparse or scales_by_frequency or not _takes_bags(grad, indices, mode):
        return NotImplemented
    terms = _gradient_by_index(grad, indices, offsets, padding, mode == MEAN)
    return aten.embedding_dense_backward(
        terms if weights is None else terms * weights[:, None], indices, rows, -1, False
    )


def embedding_bag_weights_backward(
    grad: Tensor, table: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Any:
    if not _takes_bags(grad, indices, mode):
        return NotImplemented
    products = _gradient_by_index(grad, indices, offsets, padding, False) * aten.embedding(table, indices)
    return products.sum(1).where(indices != padding, 0)


DECOMPOSITIONS: Mapping[Any, Callable[..., Any]] = {
    aten.native_dropout.default: native_dropout,
    aten.native_dropout_backward.default: native_dropout_backward,
    aten.native_group_norm.default: native_group_norm,
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
    aten.convolution.default: volumes.convolution,
    aten.convolution_backward.default: volumes.convolution_backward,
    aten._embedding_bag_backward.default: embedding_bag_backward,
    aten._embedding_bag_per_sample_weights_backward.default: embedding_bag_weights_backward,
    aten.histc.default: histc,
    aten.zero.default: zero,
    aten.bernoulli.p: bernoulli,
    aten.threshold_backward.default: threshold_backward,
}
