"""How far an answer lies from the reference's."""

import json
import math
from collections.abc import Iterator
from typing import Any


def error_between(answer: bytes, reference: bytes) -> float:
    """The relative error of the floats in JSON, in the Euclidean norm. Infinite if anything else differs."""
    if answer == reference:
        return 0
    try:
        pairs = list(_differences(json.loads(answer), json.loads(reference)))
    except ValueError:
        return math.inf
    distance, size = math.hypot(*(each for each, _ in pairs)), math.hypot(*(each for _, each in pairs))
    return 0 if distance == 0 else distance / size if size and math.isfinite(distance) else math.inf


def _differences(ours: Any, theirs: Any) -> Iterator[tuple[float, float]]:
    """Each float's difference, and the reference's value."""
    match ours, theirs:
        case float(), float() if math.isfinite(theirs):
            yield ours - theirs, theirs
        case list(), list() if len(ours) == len(theirs):
            for pair in zip(ours, theirs):
                yield from _differences(*pair)
        case dict(), dict() if ours.keys() == theirs.keys():
            # The Open Inference Protocol gives each answer an id of its own.
            for key in theirs.keys() - ({"id"} if {"model_name", "outputs"} <= theirs.keys() else set()):
                yield from _differences(ours[key], theirs[key])
        case _ if repr(ours) != repr(theirs):
            raise ValueError
