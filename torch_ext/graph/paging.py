"""Attention over a paged key-value cache. The functions define the operators, and run them where no routine does.

The cache is [page, element]. A page holds `PAGE` tokens of every layer. From a layer's offset on, each key-value head
has its keys as [feature, token] and then its values as [token, feature], so that both are read along vectors.

Both operators write to the cache without declaring it, since functionalizing would copy it. That is sound as long as
nothing else in the graph reads the cache, and no two of them have the same offset.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..library import define

PAGE = 16
MAX_FEATURES = 512  # Of a head.
HEADER_WORDS = 2  # A table of int32 starts with the number of spans, and the place of the sampler's requests.


class Span(NamedTuple):
    """One sequence's tokens in a step. Spans follow the header, in the order of their rows."""

    rows: int
    position: int  # Of the first row, in its sequence.
    pages_at: int  # Where the table lists the sequence's pages.
    source_length: int  # The encoder's tokens, to which cross-attention looks.
    source_pages_at: int


def head_elements(depth: int, value_depth: int) -> int:
    """Of one key-value head in a page. Values are padded to whole vectors of any width."""
    return PAGE * (depth + value_depth + -value_depth % 16)


class _Layer:
    def __init__(self, cache: Tensor, offset: int, heads: int, depth: int, value_depth: int) -> None:
        size = head_elements(depth, value_depth)
        elements = cache[:, offset : offset + heads * size].unflatten(1, (heads, size))
        # Both as [page, token, head, feature].
        self.keys = elements[..., : PAGE * depth].unflatten(2, (depth, PAGE)).permute(0, 3, 1, 2)
        self.values = elements[..., PAGE * depth :].unflatten(2, (PAGE, -1)).transpose(1, 2)[..., :value_depth]

    def slots(self, table: Tensor, pages_at: int, begin: int, end: int) -> tuple[Tensor, Tensor]:
        positions = torch.arange(begin, end)
        return table[pages_at + positions // PAGE].long(), positions % PAGE

    def store(self, key: Tensor, value: Tensor, table: Tensor) -> None:
        for span, rows in _spans(table):
            slots = self.slots(table, span.pages_at, span.position, span.position + span.rows)
            for pages, new in (self.keys, key), (self.values, value):
                pages[slots] = new[:, rows].transpose(0, 1).to(pages.dtype)


def _spans(table: Tensor) -> Iterator[tuple[Span, slice]]:
    first, words = 0, len(Span._fields)
    for fields in table[HEADER_WORDS : HEADER_WORDS + int(table[0]) * words].view(-1, words).tolist():
        yield Span(*fields), slice(first, first + fields[0])
        first += fields[0]


@define(
    "(Tensor key, Tensor value, Tensor cache, Tensor table, Tensor place) -> Tensor",
    lambda key, *_: key.new_empty(1, dtype=torch.float32),
)
def store_pages(key: Tensor, value: Tensor, cache: Tensor, table: Tensor, place: Tensor) -> Tensor:
    """Gives a zero. The graph must return that, or the call would be dead code."""
    _Layer(cache, int(place[0]), len(key), key.shape[2], value.shape[2]).store(key, value, table)
    return key.new_zeros(1, dtype=torch.float32)


def _like_attended(query: Tensor, *others: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], others[8])


@define(
    "(Tensor query, Tensor? key, Tensor? value, Tensor cache, Tensor table, Tensor place, Tensor? sinks, Tensor? bias,"
    " int key_heads, int value_depth, float scale, float softcap) -> Tensor",
    _like_attended,
)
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
) -> Tensor:
    """Of [head, row, feature]. Stores the keys and values and attends causally. With none, it attends to the source.

    `place` holds the layer's offset and its sliding window. It is a tensor so that all layers share one kernel.
    `bias` is [head, distance], and its last column also stands for all greater distances. A `softcap` of 0 is none.
    """
    offset, window = place.tolist()
    layer, result = _Layer(cache, offset, key_heads, query.shape[2], value_depth), []
    if key is not None and value is not None:
        layer.store(key, value, table)
    for span, rows in _spans(table):
        begin, end = max(span.position + 1 - window, 0), span.position + span.rows
        where = (span.source_pages_at, 0, span.source_length) if key is None else (span.pages_at, begin, end)
        slots = layer.slots(table, *where)
        keys, values = (each[slots].transpose(0, 1)[:, None].float() for each in (layer.keys, layer.values))
        scores = (query[:, rows].float().unflatten(0, (key_heads, -1)) @ keys.mT).flatten(0, 1) * scale
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        if key is not None:
            positions = torch.arange(begin, end, device=query.device)
            distances = positions[-span.rows :, None] - positions
            scores = scores if bias is None else scores + bias[:, distances.clamp(0, bias.shape[1] - 1)]
            scores = scores.masked_fill((distances < 0) | (distances >= window), -torch.inf)
        scores = F.pad(scores, (0, 1), value=-torch.inf)
        if sinks is not None:
            scores[..., -1] = sinks[:, None]
        result.append((scores.softmax(2)[..., :-1].unflatten(0, (key_heads, -1)) @ values).flatten(0, 1))
    return torch.cat(result, 1).to(query.dtype)
