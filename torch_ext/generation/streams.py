"""What callers get of a sequence."""

import contextlib
import queue
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from .scheduler import Scheduler
from .sequences import Sequence
from .text import Detokenizer, Tokenizer


@dataclass(frozen=True)
class Token:
    id: int
    text: str | None  # What it adds to the text, which is nothing while a character is incomplete.
    logprob: float  # The model's own, before temperature, penalties and bias.
    top: dict[int, float]  # Those of the likeliest tokens, in order.


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    text: str | None  # For a prompt that was not token ids.
    tokens: list[Token]
    finish_reason: str


class Stream(Iterator[Any]):
    """Gives ids for a prompt of ids, and else pieces of text. With `logprobs`, it gives a `Token` for each id."""

    def __init__(self, scheduler: Scheduler, sequence: Sequence, tokenizer: Tokenizer | None) -> None:
        self.ids: list[int] = []  # The new ones that have been read.
        self._scheduler, self._sequence, self._has_ended = scheduler, sequence, False
        self._peeked: list[list[float] | None] = []  # At most one.
        self._text = Detokenizer(tokenizer) if tokenizer else None

    def __del__(self) -> None:
        self._scheduler.abandon(self._sequence)

    @property
    def finish_reason(self) -> str | None:
        """ "stop", "length", "cancelled" or "error", once the engine is done with it."""
        return self._sequence.finish_reason

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt that were not computed again."""
        return self._sequence.reused

    def poll(self, seconds: float = 0) -> int:
        """The tokens that can be read at once, counting the end as one. It waits so long for there to be any."""
        if seconds > 0 and not self._peeked:
            with contextlib.suppress(queue.Empty):
                self._peeked.append(self._sequence.results.get(timeout=seconds))
        return len(self._peeked) + self._sequence.results.qsize()

    def join(self, seconds: float | None = None) -> None:
        """Waits for its end, for at most so long. Unlike reading, that takes no time from the steps."""
        self._sequence.ended.wait(seconds)

    def __next__(self) -> Any:
        sequence, count = self._sequence, self._sequence.settings.logprobs
        while not self._has_ended and (result := self._take()) is not None:
            self.ids.append(token := int(result[0]))
            is_stop = token in sequence.settings.stops
            is_last = is_stop or sequence.prompt_length + len(self.ids) == sequence.limit
            text = self._text.add([] if is_stop else [token], is_last) if self._text else None
            if count is not None:
                pairs = result[2 : 2 + 2 * min(count, sequence.settings.description.vocabulary)]
                return Token(token, text, result[1], dict(zip(map(int, pairs[::2]), pairs[1::2])))
            if text != "":
                return token if text is None else text
        had_ended, self._has_ended = self._has_ended, True
        if isinstance(sequence.error, StopIteration) and not had_ended:  # It would pass for the stream's end.
            raise RuntimeError("allowed_tokens raised StopIteration.") from sequence.error
        if sequence.error and not had_ended:
            raise sequence.error
        raise StopIteration

    def _take(self) -> list[float] | None:
        return self._peeked.pop() if self._peeked else self._sequence.results.get()

    def close(self) -> None:
        """Frees its pages at once. Any thread may call this."""
        self._has_ended = True
        self._scheduler.cancel(self._sequence)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def result_of(stream: Stream) -> Any:
    sequence = stream._sequence
    stream.join()
    items = list(stream)
    if sequence.settings.logprobs is None:
        return "".join(items) if stream._text else items
    text = "".join(each.text for each in items) if stream._text else None
    return Completion(stream.ids, text, items, str(stream.finish_reason))
