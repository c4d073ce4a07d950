"""One prompt on its way through the engine."""

import queue
import random
import threading
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .drafts import Lookup
from .settings import Settings


class Sequence:
    """Once it is submitted, only the scheduler changes it. Its caller reads `results`."""

    def __init__(self, prompt: Iterable[int], settings: Settings, source: Tensor | None = None) -> None:
        self.tokens, self.settings, self.source = array("i", prompt), settings, source
        self.choices: list[list[int]] = []  # What is left of the preamble.
        self.prompt_length = len(self.tokens)  # With all the preamble.
        self.computed = 0  # The tokens whose keys and values are in its pages.
        self.reused = 0  # Those of its prompt that it found there.
        self.pages, self.source_pages = array("i"), array("i")
        self.digests: list[bytes] = []  # Of its full pages that others may share.
        self.source_length = 0 if source is None else len(source)
        self.logits: Tensor | None = None  # Where those of every token go, if that is all that is wanted.
        self.lookup = Lookup(source) if settings.draft and not settings.allowed_tokens else None
        self._random, self._draws = random.Random(None if settings.seed is None else str(settings.seed)), list[float]()
        # The sampler's row for each new token, and then None.
        self.results: queue.SimpleQueue[list[float] | None] = queue.SimpleQueue()
        self.ended = threading.Event()
        self.finish_reason: str | None = None
        self.error: BaseException | None = None

    def follow_preamble(self, choices: list[list[int]]) -> None:
        """Takes its tokens up to the next that the model has to choose."""
        while choices and len(choices[0]) == 1:
            self.tokens.extend(choices[0])
            choices = choices[1:]
        self.choices = choices

    def end(self, reason: str, error: BaseException | None = None) -> None:
        if not self.finish_reason:
            self.finish_reason, self.error = reason, error
            self.results.put(None)
            self.ended.set()

    @property
    def limit(self) -> int:
        """The most tokens that it may come to have."""
        return min(self.prompt_length + self.settings.max_new_tokens, self.settings.description.context)

    def draw(self, position: int) -> float:
        """The random number of a new token. It is the same however often that token is guessed or recomputed."""
        number = max(position - self.prompt_length, 0)
        while len(self._draws) <= number:
            self._draws.append(self._random.getrandbits(24) / 2**24)
        return self._draws[number]


class Span(NamedTuple):
    """A sequence's part of one step."""

    sequence: Sequence
    position: int
    tokens: "array[int]"  # Guesses included.
    sampled: int  # The last rows, which get logits.
    pages: "array[int]"  # The sequence's own lists are replaced if it is cancelled meanwhile.
    source_pages: "array[int]"
    mask: "array[int] | None" = None
