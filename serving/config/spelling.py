"""Tells a slip of the hand from a key that is meant for someone else."""

import difflib
import re
from collections.abc import Iterable

_MIN_LIKENESS = 0.86  # `max_batch_size` is not `batchSize`, nor `num_workers` `minWorkers`.
_SHORTEST_ABBREVIATION = 10
_LONGEST_KEY = 100


def plain(key: object) -> str:
    """The same for `batch_size`, `Batch-Size` and `batchSize`."""
    return re.sub(r"[\W_]", "", str(key)).lower()


def meant(key: object, known: Iterable[str], likeness: float = _MIN_LIKENESS) -> str | None:
    """The known key of which this one is a near miss."""
    given = plain(key)[:_LONGEST_KEY]
    likenesses = {each: difflib.SequenceMatcher(None, given, plain(each)).ratio() for each in known}
    near = (
        each
        for each, ratio in likenesses.items()
        if ratio >= likeness
        or is_slip(given, each)
        or (len(given) >= _SHORTEST_ABBREVIATION and plain(each).startswith(given))
    )
    return max(near, key=likenesses.__getitem__, default=None)


def did_you_mean(key: object, guess: str | None) -> str:
    return f"{key} is not a setting." + (f" Did you mean {guess}?" if guess else "")


def is_slip(one: str, other: str) -> bool:
    """A letter is missing, added or wrong, or two are swapped. Short words need this: their likeness is low."""
    one, other = plain(one), plain(other)
    for _ in "start", "end":
        shared = next((at for at, (a, b) in enumerate(zip(one, other)) if a != b), min(len(one), len(other)))
        one, other = one[shared:][::-1], other[shared:][::-1]
    return max(len(one), len(other)) <= 1 or (len(one) == 2 and one == other[::-1])
