"""The shapes of chat completions and of plain ones, whole and in chunks."""

import itertools
import secrets
import time
from collections.abc import Callable
from typing import Any

from .choices import Choice, Piece

Fields = dict[str, Any]
_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for a token that cannot come. JSON has no infinity.


class CompletionShape:
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, bytes_of: Callable[[int], bytes] | None) -> None:
        """`bytes_of` spells a token, if log-probabilities are asked for."""
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._bytes_of = bytes_of

    def whole(self, choices: list[Choice], usage: Fields) -> Fields:
        entries = []
        for index, choice in enumerate(choices):
            content = self._content(choice, "".join(each.text for each in choice.pieces), is_chunk=False)
            entries.append(self._entry(index, choice, content, 0))
        return self._head | {"object": self.whole_kind, "choices": entries, "usage": usage}

    def chunk(self, index: int, choice: Choice) -> Fields:
        """Of its last piece."""
        content = self._content(choice, choice.pieces[-1].text, is_chunk=True)
        entry = self._entry(index, choice, content, len(choice.pieces) - 1)
        return self._head | {"object": self.chunk_kind, "choices": [entry]}

    def usage_chunk(self, usage: Fields) -> Fields:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": usage}

    def _entry(self, index: int, choice: Choice, content: Fields, first: int) -> Fields:
        logprobs = self._logprobs(choice.pieces, first) if self._bytes_of else None
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _content(self, choice: Choice, text: str, is_chunk: bool) -> Fields:
        return {"text": text}

    def _logprobs(self, pieces: list[Piece], first: int) -> Fields:
        offsets = list(itertools.accumulate((len(each.text) for each in pieces), initial=0))
        tokens = [(offsets[at], token) for at in range(first, len(pieces)) for token in pieces[at].tokens]
        chosen = [self._scored(token.id, token.logprob) for _, token in tokens]
        tops = [itertools.starmap(self._scored, (token.top | {token.id: token.logprob}).items()) for _, token in tokens]
        return {
            "tokens": [each["token"] for each in chosen],
            "token_logprobs": [each["logprob"] for each in chosen],
            "top_logprobs": [{each["token"]: each["logprob"] for each in top} for top in tops],
            "text_offset": [offset for offset, _ in tokens],
        }

    def _scored(self, token: int, logprob: float) -> Fields:
        assert self._bytes_of
        raw = self._bytes_of(token)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": max(logprob, _IMPOSSIBLE), "bytes": [*raw]}


class ChatShape(CompletionShape):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, choice: Choice, text: str, is_chunk: bool) -> Fields:
        calls = choice.tool_calls if choice.finish_reason else []
        if not is_chunk:
            message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
            return {"message": message | ({"tool_calls": calls} if calls else {})}
        delta: Fields = {"role": "assistant", "content": text} if len(choice.pieces) == 1 else {"content": text}
        return {"delta": delta | ({"tool_calls": [c | {"index": n} for n, c in enumerate(calls)]} if calls else {})}

    def _logprobs(self, pieces: list[Piece], first: int) -> Fields:
        content = [
            self._scored(token.id, token.logprob)
            | {"top_logprobs": [self._scored(*each) for each in token.top.items()]}
            for piece in pieces[first:]
            for token in piece.tokens
        ]
        return {"content": content, "refusal": None}
