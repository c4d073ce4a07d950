"""Writes the table of a step, and makes its one native call. graph/paging.py and graph/sampling.py define the table."""

import functools
import operator
import pkgutil
import struct
from array import array
from collections import abc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph import paging
from ..graph.sampling import REQUEST, sample_tokens
from ..runtime.arena import lasting_tensors
from .programs import Programs
from .sequences import Sequence, Span
from .settings import token_ids

_SPAN_WORDS, _REQUEST_WORDS = len(paging.Span._fields), REQUEST.size // 4
_SPAN, _ZERO = struct.Struct(f"{_SPAN_WORDS}i"), array("i", [0])
_sampled_of = operator.attrgetter("sampled")
_GREEDY = (0, 1, 0, 1, 0, 0)


class Stepper:
    """It owns the cache. One thread uses it at a time."""

    @torch.inference_mode(False)  # The engine's thread writes to its tensors.
    def __init__(self, programs: Programs, pages: int) -> None:
        self.programs, description = programs, programs.description
        shape, dtype = (pages, description.page_elements), pkgutil.resolve_name(description.cache_dtype)
        self._on_host = programs.device.type == "cpu"
        if self._on_host:  # Its pages take memory only once they are written.
            [self._cache] = lasting_tensors([torch.empty(shape, dtype=dtype, device="meta")])
        else:
            self._cache = torch.zeros(shape, dtype=dtype, device=programs.device)
        self._cache_shape, self._vocabulary = shape, description.vocabulary
        # Making a tensor takes as long as much of a step's Python, so ids, positions and rows keep theirs.
        self._numbers = memoryview(array("q", [0]) * (3 * description.max_rows))
        self._host_numbers = torch.frombuffer(self._numbers, dtype=torch.int64)
        numbers = self._device_numbers = self._host_numbers.to(programs.device)
        self._inputs = functools.lru_cache(1024)(
            lambda rows, sampled: numbers[: 2 * rows + sampled].split([rows, rows, sampled])
        )
        self._grow_table(1024)

    def touch(self, first_page: int) -> None:
        self._cache[first_page:].zero_()

    @torch.inference_mode(False)
    def _grow_table(self, words: int) -> None:
        self._words = memoryview(array("i", bytes(4 * words)))
        self._table = torch.frombuffer(self._words, dtype=torch.int32)
        self._device_table = self._table.to(self.programs.device)

    def _arguments(self, sizes: abc.Sequence[int], inputs: abc.Sequence[Tensor], table: "array[int]") -> list[Any]:
        if len(table) > len(self._words):
            self._grow_table(2 * len(table))
        self._words[: len(table)] = table
        if not self._on_host:  # The copies keep their addresses, which a CUDA graph reads in place.
            self._device_table.copy_(self._table, non_blocking=True)
            self._device_numbers.copy_(self._host_numbers, non_blocking=True)
        return [*sizes, len(self._words), *self._cache_shape, *inputs, self._device_table, self._cache]

    def encode(self, sequence: Sequence, pages: "array[int]") -> None:
        """Fills the source's pages."""
        assert self.programs.encoder is not None and sequence.source is not None
        table = array("i", [1, 0, sequence.source_length, 0, paging.HEADER_WORDS + _SPAN_WORDS, 0, 0]) + pages
        sizes = [] if sequence.source.is_floating_point() else [sequence.source_length]
        self.programs.encoder(self._arguments(sizes, [sequence.source.to(self.programs.device)], table))

    def step(self, spans: abc.Sequence[Span]) -> list[Tensor]:
        """The sampler's results and the logits, of the sampled rows in order."""
        ids: list[int] = []
        positions: list[int] = []
        rows: list[int] = []
        table, at = _ZERO * (paging.HEADER_WORDS + _SPAN_WORDS * len(spans)), paging.HEADER_WORDS
        table[0], table[1] = len(spans), (request_at := len(table))
        table += _ZERO * (_REQUEST_WORDS * (sum(map(_sampled_of, spans)) or 1))
        for span in spans:
            sequence, position, tokens, sampled, pages, source_pages, _ = span
            ids += tokens
            positions += range(position, position + len(tokens))
            _SPAN.pack_into(
                table, 4 * at, len(tokens), position, len(table), sequence.source_length, len(table) + len(pages)
            )
            table += pages + source_pages
            at += _SPAN_WORDS
            if sampled:
                rows += range(len(ids) - sampled, len(ids))
                self._write_requests(table, request_at, span)
                request_at += _REQUEST_WORDS * sampled
        rows = rows or [0]  # No size may be zero. A request of zeros is greedy.
        self._numbers[: 2 * len(ids) + len(rows)] = array("q", ids + positions + rows)
        results = self.programs.step(self._arguments((len(ids), len(rows)), self._inputs(len(ids), len(rows)), table))
        return results if self._on_host else [sample_tokens(results[0], self._table), *results]

    def _write_requests(self, table: "array[int]", at: int, span: Span) -> None:
        sequence, settings, end = span.sequence, span.sequence.settings, span.position + len(span.tokens)
        first, is_free = end - span.sampled + 1, not sequence.choices and sequence.logits is None
        history_at, mask_at = len(table), 0
        if settings.has_penalties and is_free:
            table += sequence.tokens[: span.position] + span.tokens
        if span.mask is not None:
            mask_at = len(table)
            table += span.mask
        for position in range(first, end + 1):  # Of the token that the row predicts.
            bias = (
                span.tokens[:0]
                if not is_free
                else settings.bias
                if position > sequence.prompt_length
                else settings.first_bias
            )
            draw = sequence.draw(position) if settings.temperature else 0
            history = sequence.prompt_length, position if settings.has_penalties and is_free else 0, history_at
            floats = settings.floats if is_free else _GREEDY
            REQUEST.pack_into(
                table, 4 * at, *floats, draw, *settings.integers, len(bias) // 2, len(table), *history, mask_at
            )
            table += bias
            at += _REQUEST_WORDS


def mask_words(allowed: Any, vocabulary: int) -> "array[int]":
    """From ids, or from a bool for each token. A tokenizer may have fewer tokens than its model."""
    if not isinstance(allowed, abc.Iterable):
        raise TypeError(f"allowed_tokens must give token ids or a mask, not {allowed!r:.40}.")
    given = np.asarray(allowed if hasattr(allowed, "shape") else list(allowed))
    bits = np.zeros(vocabulary + -vocabulary % 32, bool)
    if given.dtype != bool and given.size > 2 and given.max() <= 1:
        raise TypeError(f"allowed_tokens gave a mask of {given.dtype}. A mask is of bools.")
    if given.dtype != bool:
        bits[token_ids(given, vocabulary, "The result of allowed_tokens")] = True
    elif given.ndim == 1 and len(given) <= vocabulary:
        bits[: len(given)] = given
    else:
        raise ValueError(f"allowed_tokens gave a mask of shape {list(given.shape)} for a vocabulary of {vocabulary}.")
    return array("i", np.packbits(bits, bitorder="little").tobytes())
