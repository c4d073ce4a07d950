"""Holds a model's tokens to a JSON schema or to a tool call, with llguidance."""

import functools
import json
from collections.abc import Callable
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from .parameters import Refusal, ResponseFormat, Tool
from .tools import CLOSE, OPEN

# Given a free hand, a small model fills its answer with white space.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, min(vocabulary, len(tokenizer))

    @functools.cached_property
    def _trie(self) -> llguidance.LLTokenizer | None:
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer)
        except ValueError:  # It cannot spell every byte, as T5's cannot.
            return None

    @property
    def trie(self) -> llguidance.LLTokenizer:
        if not self._trie:
            raise Refusal("This model's tokenizer cannot be held to a schema.", "model", "unsupported_parameter")
        return self._trie

    def spell(self, token: int) -> bytes:
        if token >= self._vocabulary:
            return b""
        if self._trie:
            return bytes(self._trie.decode_bytes([token]))
        return str(self._tokenizer.convert_ids_to_tokens(token)).replace("\u2581", " ").encode()

    def of(self, wanted: ResponseFormat, tools: list[Tool], needs_call: bool, allows_several: bool) -> str | None:
        """The grammar of an answer, or None if it is free."""
        if (wanted.type == "json_schema") != bool(wanted.json_schema):
            raise Refusal("response_format takes a json_schema if, and only if, that is its type.", "response_format")
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        answer = None if wanted.type == "text" else _json(schema, not wanted.json_schema or wanted.json_schema.strict)
        if not tools:
            return answer and f"start: {answer}"
        opening, closing = self._marker(OPEN), self._marker(CLOSE)
        bodies = [
            f"{json.dumps(json.dumps({'name': each.function.name})[:-1] + ', ' + json.dumps('arguments') + ': ')} "
            + _json(_arguments(each.function.parameters), each.function.strict)
            for each in tools
        ]
        rules = [f'rest: "\\n" ({" | ".join(f"body{n}" for n in range(len(tools)))}) "}}\\n" {closing}']
        rules += [f"body{n}: {body}" for n, body in enumerate(bodies)]
        more = f'("\\n" {opening} rest)*' if allows_several else ""
        if needs_call:  # Forced to call, a model may never learn when to stop.
            return "\n".join([f"start: {opening} rest", *rules])
        if answer:
            return "\n".join([f"start: {opening} rest {more} | answer", f"answer: {answer}", *rules])
        # Text is free until it opens a call. A marker that is one special token cannot be a part of text.
        opened = f"opened: TEXT {opening}" if opening.startswith("<[") else f"opened[lazy]: TEXT {opening}"
        return "\n".join([f"start: TEXT | opened rest {more}", opened, r"TEXT: /(.|\n)*/", *rules])

    def hook(self, grammar: str, param: str) -> Callable[[list[int]], np.ndarray]:
        """For the engine's `allowed_tokens`, for one sequence."""
        matcher, consumed = llguidance.LLMatcher(self.trie, grammar, log_level=0), 0
        if matcher.is_error() or not any(matcher.compute_bitmask()) or matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:500]
            raise Refusal(f"The schema cannot be kept to: {cause}", param)

        def allowed(ids: list[int]) -> np.ndarray:
            nonlocal consumed
            matcher.consume_tokens(ids[consumed:])
            consumed, bits = len(ids), np.frombuffer(matcher.compute_bitmask(), np.uint8)
            if matcher.is_error():  # It would now end the text, as if that were whole.
                raise RuntimeError(f"The grammar has failed: {matcher.get_error()[:500]}")
            return np.unpackbits(bits, bitorder="little").view(bool)[: self._vocabulary]

        return allowed

    def _marker(self, text: str) -> str:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return f"<[{ids[0]}]>" if len(ids) == 1 and self.trie.is_special_token(ids[0]) else json.dumps(text)


def _arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the parameters that it lists, unless it says otherwise."""
    lists_them = schema.keys() <= {"type", "title", "description", "properties", "required", "$defs"}
    return {"type": "object", "additionalProperties": False} | schema if lists_them else schema


def _json(schema: dict[str, Any], is_strict: bool) -> str:
    """Unless it is strict, the keywords that llguidance cannot enforce are passed over."""
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING | {'lenient': not is_strict}})}"
