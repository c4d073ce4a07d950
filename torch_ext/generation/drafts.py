"""Guesses the next tokens by finding the last few earlier in the context (prompt lookup decoding)."""

from array import array

from torch import Tensor

_MATCH_IN_A_QUOTE, _FIRST_MATCH, _SURE_MATCH = 2, 3, 8  # Tokens.
_FEW, _MANY = 3, 7  # Guesses. A step of four rows costs little more than one of a single row.
_LONGEST_PAUSE = 32


class Lookup:
    """A wrong guess costs time, so each makes it ask for a longer match, and rest for longer."""

    def __init__(self, source: Tensor | None) -> None:
        self.source = b"" if source is None or source.is_floating_point() else array("i", source.tolist()).tobytes()
        self.match, self.count, self.pause, self.misses = _FIRST_MATCH, _FEW, 0, 0

    def guess(self, tokens: "array[int]", most: int) -> "array[int]":
        self.pause -= 1
        if self.pause >= 0 or len(tokens) < self.match:
            return tokens[:0]
        text = self.source + tokens.tobytes()
        if not (end := _end_of_match(text, self.match)):
            return tokens[:0]
        for length in range(self.match + 1, _SURE_MATCH + 1):  # The longest match is the likeliest to go on.
            if not (longer := _end_of_match(text, length)):
                break
            end = longer
        count = min(self.count, most)
        following = array("i", text[end : end + 4 * count])
        return (following * count)[:count]  # A match that runs into the present is a loop.

    def learn(self, guessed: int, accepted: int) -> None:
        self.count = _MANY if accepted == guessed else _FEW
        if accepted == 0:
            self.misses += 1
            self.match, self.pause = min(self.match + 1, _SURE_MATCH), min(2**self.misses // 2, _LONGEST_PAUSE)
        elif accepted == guessed:
            self.match, self.misses = _MATCH_IN_A_QUOTE, 0


def _end_of_match(text: bytes, tokens: int) -> int:
    """Where the latest earlier copy of the last tokens ends, or 0."""
    suffix, end = text[-4 * tokens :], len(text) - 4
    while (start := text.rfind(suffix, 0, end)) >= 0 and start % 4:
        end = start + len(suffix) - 1
    return 0 if start < 0 else start + len(suffix)
