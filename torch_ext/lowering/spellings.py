"""Decompositions that torch lacks. Like its own, they run on fake tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..torch_compat import OpOverload
from .registry import aten

_PADDING_MASK = 1
# Where the operator on one tensor has another name or signature than the operator on lists.
_FOR_ONE: Mapping[str, Callable[..., Any]] = {
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
}


def for_each(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = str(operator).split(".")[1].removeprefix("_foreach_")
    function = _FOR_ONE.get(name) or getattr(aten, name, None)
    if function is None:
        return NotImplemented
    count = max(len(each) for each in args if isinstance(each, list | tuple))
    # A vector holds a number for each tensor.
    columns = [
        each if isinstance(each, list | tuple) or getattr(each, "ndim", 0) > 0 else [each] * count for each in args
    ]
    return [function(*(column[i] for column in columns), **kwargs) for i in range(count)]


def _encoder_layer(x: Tensor, width: int, heads: int, *parameters: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls in inference."""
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
    return x


FUSED_LAYERS: Mapping[OpOverload, Callable[..., Any]] = {aten._transformer_encoder_layer_fwd.default: _encoder_layer}
