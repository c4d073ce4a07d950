"""One of a request's sequences as text: cut at its stop strings, and with its tool calls set apart."""

from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

from tokenizers.decoders import DecodeStream

from torchkiln.torch_ext import Stream, Token

from .tools import OPEN, calls_in

Calls = Literal["never", "first", "anywhere"]  # Where in an answer a tool call may begin.


class Piece(NamedTuple):
    text: str
    tokens: list[Token]  # If log-probabilities are asked for.


class Choice:
    def __init__(
        self, stream: Stream, tokenizer: Any, context: list[int], stops: Collection[str], calls: Calls
    ) -> None:
        """`context` are the tokens that it continues, on which a leading space may depend."""
        self.stream, self.pieces = stream, list[Piece]()
        self.finish_reason: str | None = None
        while context and tokenizer.decode(context).endswith("\ufffd"):  # The decoder would repeat such a context.
            context = context[:-1]
        self._tokenizer, self._decoder = tokenizer, DecodeStream(ids=context, skip_special_tokens=True)
        self._undecoded: list[int] = []  # They end inside a character.
        may_call, self._calls_come_first = calls != "never", calls == "first"
        self._marks = [*stops, *[OPEN] * may_call]
        self._opening_id = tokenizer.token_to_id(OPEN) if may_call else None
        self._held = ""  # It may yet turn out to begin a mark.
        self._calls: str | None = None  # The text from the first call on.

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return calls_in(self._calls or "")

    def advance(self) -> Iterator[Piece]:
        """Through all that the engine has written so far."""
        for _ in range(self.stream.poll()):
            if not self.finish_reason:
                item = next(self.stream, None)
                self.pieces.append(piece := Piece(self._end(), []) if item is None else self._read(item))
                yield piece

    def _read(self, item: Token | int) -> Piece:
        token = item.id if isinstance(item, Token) else item
        new = OPEN if token == self._opening_id else self._decoder.step(self._tokenizer, token)
        self._undecoded = [] if new else [*self._undecoded, token]
        is_scored = isinstance(item, Token) and (new or self._tokenizer.decode([token]))  # An end token is no text.
        text = self._add(new or "")
        if text and self._calls_come_first:  # It has begun its JSON, in which a marker is only a string.
            self._marks, self._opening_id = [], None
        return Piece(text, [item] if isinstance(item, Token) and is_scored else [])

    def _end(self) -> str:
        reason, text = self.stream.finish_reason or "cancelled", self._add(self._tokenizer.decode(self._undecoded))
        self.finish_reason = self.finish_reason or ("tool_calls" if reason == "stop" and self.tool_calls else reason)
        return text + self._held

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
