"""The winners of auto-tuning, kept in the kernel cache."""

import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from .cache import current_cache
from .flags import digest

logger = logging.getLogger("torchkiln.autotune")
Candidate = TypeVar("Candidate")


def choose(problem: str, candidates: Mapping[str, Candidate], seconds: Callable[[Candidate], float]) -> Candidate:
    """The fastest candidate. `problem` names the work and the processor; each is timed once."""
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    cache, key = current_cache(), digest([problem, *candidates])
    winner = cache.recall(key)
    if winner not in candidates:
        times = {name: seconds(candidate) for name, candidate in candidates.items()}
        winner = min(times, key=times.__getitem__)
        logger.info("%s: %s is the fastest of %d, at %.1f us", problem, winner, len(times), times[winner] * 1e6)
        cache.remember(key, winner)
    return candidates[winner]
