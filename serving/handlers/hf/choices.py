"""One of a request's sequences as text: cut at its stop strings, and with its tool calls set apart."""

from collections.abc import Collection
from typing import Any, NamedTuple

from tokenizers.decoders import DecodeStream

from torchkiln.torch_ext import Stream, Token

from .tools import OPEN, calls_in


class Piece(NamedTuple):
    text: str
    tokens: list[Token]  # If log-probabilities are asked for.


class Choice:
    def __init__(
        self, stream: Stream, tokenizer: Any, context: list[int], stops: Collection[str], may_call: bool
    ) -> None:
        """`context` are the tokens that it continues, on which a leading space may depend."""
        self.stream, self.pieces = stream, list[Piece]()
        self.finish_reason: str | None = None
        self._tokenizer, self._decoder = tokenizer, DecodeStream(ids=context, skip_special_tokens=True)
        self._marks = [*stops, *[OPEN] * may_call]
        self._opening_id = tokenizer.token_to_id(OPEN) if may_call else None
        self._held = ""  # It may yet turn out to begin a mark.
        self._calls: str | None = None  # The text from the first call on.

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return calls_in(self._calls or "")

    def advance(self) -> Piece:
        """By one token, or else to its end."""
        item = next(self.stream, None)
        tokens = [item] if isinstance(item, Token) else []
        if item is None:
            reason = self.stream.finish_reason or "cancelled"
            self.finish_reason = "tool_calls" if reason == "stop" and self.tool_calls else reason
            text, self._held = self._held, ""
        else:
            token = tokens[0].id if tokens else item
            text = self._add(OPEN if token == self._opening_id else self._decoder.step(self._tokenizer, token) or "")
        self.pieces.append(piece := Piece(text, tokens))
        return piece

    def _add(self, new: str) -> str:
        if self._calls is not None:
            self._calls += new
            return ""
        text = self._held + new
        if found := [(text.index(mark), mark) for mark in self._marks if mark in text]:
            (end, mark), self._held = min(found), ""
            if mark == OPEN:
                self._calls = text[end:]
            else:
                self.finish_reason = "stop"
                self.stream.close()
            return text[:end]
        starts = (at for at in range(len(text)) if any(mark.startswith(text[at:]) for mark in self._marks))
        end = next(starts, len(text)) if self._marks else len(text)
        self._held = text[end:]
        return text[:end]
