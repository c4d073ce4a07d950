"""The attention and mask functions that a traced model calls, through the interfaces that transformers offers."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from ...graph.paging import head_elements
from ...library import kiln
from ...torch_compat import disable_current_modes, unset_fake_temporarily

IMPLEMENTATION = "kiln_paged"
_NO_WINDOW = 1 << 30
_POSITIONS = "position_ids", "cache_position"  # They reach the attention function, which has no use for them.


class Unservable(ValueError):
    """The message says why, as a clause about the model."""


@dataclass(frozen=True)
class _Mask:
    """Stands where the model expects a tensor. Any other use of it than to pass it on whole fails, as it must."""

    is_causal: bool
    window: int = _NO_WINDOW

    def __getitem__(self, index: Any) -> Self:
        if not isinstance(index, tuple) or any(each not in (slice(None), slice(0, None)) for each in index):
            raise Unservable("it takes a part of its attention mask")
        return self


def _describe_mask(mask_function: Any, config: Any, local_size: int | None = None, **_: Any) -> _Mask:
    if local_size and local_size == getattr(config, "attention_chunk_size", None):
        return _Mask(True)  # The engine's context ends with the first chunk.
    window = local_size or _NO_WINDOW
    with unset_fake_temporarily(), disable_current_modes():
        places = torch.tensor([0, 1, 2, 100, 5000, 1 << 20, local_size or 0])
        distances, zero = places[:, None] - places, torch.tensor(0)
        seen = mask_function(zero, zero, places[:, None], places)
        if (seen == ((distances >= 0) & (distances < window))).all():
            return _Mask(True, window)
        if seen.all():
            return _Mask(False)
    raise Unservable("its mask is neither causal, nor a sliding window, nor full")


@dataclass
class Pass:
    """One traced run. It gives each layer its place in a page: the decoder's pages and the source's have their own."""

    cache: Tensor
    table: Tensor
    rows: Any  # The number of the decoder's tokens.
    source_length: Any = None
    stores_source: bool = False  # The decoder runs only for the keys and values of its cross-attention.
    in_encoder: bool = False
    own_elements: int = 0
    source_elements: int = 0
    stores: list[Tensor] = field(default_factory=list)
    biases: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # As the model has them, and by distance.

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any) -> Tensor:
        """All are [head, row, feature]."""
        scale = settings.pop("scaling", None) or query.shape[2] ** -0.5
        bias, sinks = settings.pop("position_bias", None), settings.pop("s_aux", None)
        softcap = settings.get("softcap") or 0
        if unknown := [name for name, each in settings.items() if torch.is_tensor(each) and name not in _POSITIONS]:
            raise Unservable(f"its attention takes {unknown[0]}")
        if mask is None:
            is_causal = (
                getattr(module, "is_causal", True) if settings.get("is_causal") is None else settings["is_causal"]
            )
            mask = _Mask(is_causal, settings.get("sliding_window") or _NO_WINDOW)
        if not isinstance(mask, _Mask):
            raise Unservable("it makes an attention mask of its own")
        if self.in_encoder:
            if mask.is_causal or softcap or sinks is not None:
                raise Unservable("its encoder's attention is not the plain kind")
            return F.scaled_dot_product_attention(
                query[None], key[None], value[None], bias, scale=scale, enable_gqa=len(key) != len(query)
            )[0]
        sizes = len(key), value.shape[2], float(scale), float(softcap)
        elements = len(key) * head_elements(key.shape[2], value.shape[2])
        if str(key.shape[1]) == str(self.source_length):  # Comparing symbols would add a guard.
            if bias is not None and getattr(module, "has_relative_attention_bias", True):
                raise Unservable("its cross-attention has a position bias")
            place = torch.tensor([self.source_elements, _NO_WINDOW], dtype=torch.int32, device=query.device)
            self.source_elements += elements
            if self.stores_source:
                self.stores.append(kiln.store_pages(key, value, self.cache, self.table, place))
            return kiln.paged_attention(query, None, None, self.cache, self.table, place, sinks, None, *sizes)
        if not mask.is_causal or not str(key.shape[1]) == str(query.shape[1]) == str(self.rows):
            raise Unservable("its decoder's attention is not causal attention to its own tokens")
        place = torch.tensor([self.own_elements, mask.window], dtype=torch.int32, device=query.device)
        self.own_elements += elements
        bias = None if bias is None else self.by_distance(module, bias)
        return kiln.paged_attention(query, key, value, self.cache, self.table, place, sinks, bias, *sizes)

    def by_distance(self, module: Any, bias: Tensor) -> Tensor:
        """A bias of T5's kind is the same from some distance on. Later layers may be handed the first one's."""
        if not any(each is bias for each, _ in self.biases):
            if not getattr(module, "has_relative_attention_bias", False):
                raise Unservable("its attention has a bias that does not depend on the distance alone")
            length = module.relative_attention_max_distance + 1
            self.biases.append(
                (bias, module.compute_bias(1, length, past_seen_tokens=length - 1)[0, :, 0].flip(1).float())
            )
        return next(table for each, table in self.biases if each is bias)


CURRENT: ContextVar[Pass] = ContextVar("pass")  # Not every model hands keywords on to its attention.


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **settings: Any) -> Any:
    if len(query) != 1:
        raise Unservable("its attention regroups the tokens into batches")
    result = CURRENT.get().attend(module, query[0], key[0], value[0], attention_mask, **settings)
    return result.transpose(0, 1)[None].contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
