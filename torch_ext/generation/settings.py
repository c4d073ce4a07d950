"""The arguments of `generate` and `stream`, checked."""

import hashlib
import math
import numbers
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self, TypeAlias

from ..graph.sampling import MAX_LOGPROBS
from .description import Description

# From the new ids so far to the tokens that may follow: their ids, or a bool for each of the vocabulary.
AllowedTokens: TypeAlias = Callable[[list[int]], Any]
_FLOAT32 = 3e38


def token_ids(given: Iterable[Any], vocabulary: int, what: str) -> "array[int]":
    ids = given.tolist() if hasattr(given, "tolist") else list(given)
    for each in ids:
        if isinstance(each, bool) or not isinstance(each, numbers.Integral):
            raise TypeError(f"{what} has {each!r:.40}, which is no token id.")
        if not 0 <= int(each) < vocabulary:
            raise ValueError(f"{what} has the id {each}, which is outside the vocabulary of {vocabulary}.")
    return array("i", ids)


def _require(name: str, value: Any, low: float, high: float = math.inf, kind: type = numbers.Real) -> None:
    noun = "a whole number" if kind is numbers.Integral else "a number"
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} takes {noun}, not {value!r:.40}.")
    if not low <= value <= min(high, _FLOAT32):  # type: ignore[operator]
        raise ValueError(f"{name} takes {noun} from {low} {f'to {high}' if high < math.inf else 'up'}, not {value}.")


@dataclass
class Settings:
    description: Description
    max_new_tokens: int = 64
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    stop_ids: Iterable[int] | None = None
    draft: str | None = "lookup"
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    allowed_tokens: AllowedTokens | None = None
    language: str | None = None
    decoder_prompt: Iterable[int] | None = None
    cache_salt: str = ""

    @classmethod
    def of(cls, description: Description, *values: Any, **named: Any) -> Self:
        known = [each.name for each in fields(cls)[1:]]
        if unknown := named.keys() - known:
            raise TypeError(f"Engine has no setting {min(unknown)!r}. It has {', '.join(known)}.")
        return cls(description, *values, **named)

    def __post_init__(self) -> None:
        description = self.description
        _require("max_new_tokens", self.max_new_tokens, 0, kind=numbers.Integral)
        _require("temperature", self.temperature, 0)
        _require("top_p", self.top_p, 0, 1)
        _require("min_p", self.min_p, 0, 1)
        _require("repetition_penalty", self.repetition_penalty, 1e-6)
        for name in "presence_penalty", "frequency_penalty":
            _require(name, getattr(self, name), -100, 100)
        for name, low, high in ("top_k", 0, math.inf), ("logprobs", 0, MAX_LOGPROBS), ("seed", -(2**63), math.inf):
            if getattr(self, name) is not None:
                _require(name, getattr(self, name), low, high, numbers.Integral)
        if self.draft not in ("lookup", None):
            raise ValueError(f"draft is 'lookup' or None, not {self.draft!r:.40}.")
        if self.allowed_tokens is not None and not callable(self.allowed_tokens):
            raise TypeError("allowed_tokens takes a function, from the new ids so far to the tokens that may follow.")
        if self.language is not None and self.language not in description.languages:
            known = ", ".join(description.languages) or "none"
            raise ValueError(f"{description.architecture} has no language {self.language!r:.40}. It has {known}.")
        if not isinstance(self.cache_salt, str):
            raise TypeError("cache_salt takes text. Only prompts with the same one share their cached pages.")
        self.root_digest = hashlib.sha256(self.cache_salt.encode(errors="surrogatepass")).digest()
        self.preamble = self._preamble()
        stops = description.stop_ids if self.stop_ids is None else self.stop_ids
        self.stops = frozenset(
            token_ids([stops] if isinstance(stops, numbers.Integral) else stops, description.vocabulary, "stop_ids")
        )
        self.has_penalties = (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)
        if not isinstance(given := self.logit_bias or {}, Mapping):
            raise TypeError("logit_bias takes a dict, from token ids to what is added to their logits.")
        token_ids(given, description.vocabulary, "logit_bias")
        for value in given.values():
            if value != -math.inf:
                _require("A value of logit_bias", value, -_FLOAT32)
        bias = {**given, **dict.fromkeys(description.never_ids, -math.inf)}
        self.bias = _bias_words(bias)
        self.first_bias = _bias_words(bias | dict.fromkeys(description.never_first_ids, -math.inf))
        # The fields of a request, before and after its draw.
        self.floats = self.temperature, self.top_p, self.min_p, *self._penalties
        self.integers = min(self.top_k or 0, description.vocabulary), -1 if self.logprobs is None else self.logprobs

    def _preamble(self) -> list[list[int]]:
        description = self.description
        if self.decoder_prompt is None:
            chosen = [description.languages[self.language]] if self.language else None
            return [chosen if chosen and len(ids) > 1 else ids for ids in description.preamble]
        ids = token_ids(self.decoder_prompt, description.vocabulary, "decoder_prompt")
        if self.language or not description.max_source or not 0 < len(ids) < description.context:
            raise ValueError(
                f"decoder_prompt takes 1 to {description.context - 1} ids, for an encoder-decoder with no language=."
            )
        return [[each] for each in ids]

    @property
    def _penalties(self) -> tuple[float, float, float]:
        return self.repetition_penalty, self.presence_penalty, self.frequency_penalty


def _bias_words(bias: Mapping[int, float]) -> "array[int]":
    return array("i", bias) + array("i", array("f", bias.values()).tobytes())
