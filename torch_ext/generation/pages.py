"""Who holds each page of the key-value cache, and which full pages a new prompt may share."""

import hashlib
from array import array
from collections import Counter, OrderedDict

from ..graph.paging import PAGE
from .sequences import Sequence


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _digest(previous: list[bytes], sequence: Sequence) -> bytes:
    """Of the next page. It covers the salt, and all tokens up to that page's end."""
    first, before = len(previous) * PAGE, previous[-1] if previous else sequence.settings.root_digest
    return hashlib.sha256(before + sequence.tokens[first : first + PAGE].tobytes()).digest()


class PagePool:
    def __init__(self, count: int) -> None:
        self.count = count
        self.touched = 0  # Pages from here on have never been used, and take no memory.
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Full pages that nobody holds, the least recent first.
        self._holders = Counter[int]()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def admit(self, sequence: Sequence, reserve: int) -> bool:
        """Gives it pages for all its tokens, if `reserve` stay free. Those that it finds computed, it shares."""
        digests: list[bytes] = []
        may_share = sequence.source is None and sequence.logits is None
        # The last token is always computed, for its logits.
        while may_share and (len(digests) + 1) * PAGE < len(sequence.tokens):
            if (digest := _digest(digests, sequence)) not in self._by_digest:
                break
            digests.append(digest)
        shared = [self._by_digest[each] for each in digests]
        own, source = pages_for(len(sequence.tokens)) - len(shared), pages_for(sequence.source_length)
        if own + source + sum(page in self._idle for page in shared) + reserve > self.free:
            return False
        for page in shared:
            self._idle.pop(page, None)
            self._holders[page] += 1
        sequence.pages = array("i", [*shared, *(self._take() for _ in range(own))])
        sequence.source_pages = array("i", [self._take() for _ in range(source)])
        sequence.digests, sequence.computed = digests, len(shared) * PAGE
        return True

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Whether it now has pages for so many."""
        while len(sequence.pages) * PAGE < tokens and self.free:
            sequence.pages.append(self._take())
        return len(sequence.pages) * PAGE >= tokens

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Offers the pages that its first `tokens` fill."""
        while (len(sequence.digests) + 1) * PAGE <= tokens and sequence.source is None:
            page, digest = sequence.pages[len(sequence.digests)], _digest(sequence.digests, sequence)
            sequence.digests.append(digest)
            if self._by_digest.setdefault(digest, page) == page:
                self._digests[page] = digest

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.source_pages + sequence.pages):  # A prefix then outlasts what follows it.
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digests:
                    self._idle[page] = None
                else:
                    self._empty.append(page)
        sequence.pages, sequence.source_pages, sequence.digests, sequence.computed = array("i"), array("i"), [], 0

    def forget(self) -> None:
        """Ends all sharing of what has been computed so far."""
        self._empty += self._idle
        for each in self._idle, self._by_digest, self._digests:
            each.clear()

    def _take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        elif self.touched < self.count:
            page, self.touched = self.touched, self.touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
        self._holders[page] = 1
        return page
