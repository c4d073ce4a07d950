"""Which examples make which step. The plan is seeded, and never looks inside an example."""

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np


def echoed_length(factor: float, batches: int) -> int:
    return math.floor(_exact(factor) * batches + Fraction(1, 2))


def _exact(factor: float) -> Fraction:
    """1.1 means 11/10, not the float next to it."""
    return Fraction(factor).limit_denominator(10**6)


class Step(NamedTuple):
    kind: str  # Only examples of one kind can share a batch.
    rows: int  # How many items it draws.
    examples: int  # How many examples those hold: an item is one example, or a whole batch.
    nbytes: int


class Plan:
    """A shuffle buffer in which copies of one example cannot meet.

    Each row of a batch has a lane: a shuffle buffer of its own. All copies of an example lie in one lane, and a step
    draws one item from each. A source batch that is to be used k times adds k steps of its own size, so the lanes
    always hold just what the steps will draw, and every step has the size of a batch that the source gave.
    """

    def __init__(self, seed: Sequence[int]) -> None:
        self._rng = np.random.default_rng(seed)
        # It starts at random, so that a fractional factor favours other batches in each epoch.
        self._credit = Fraction(int(self._rng.integers(2**32)), 2**32)
        self._lanes: dict[str, list[list[Any]]] = {}
        self.steps: list[Step] = []
        self.examples = self.nbytes = 0

    @property
    def kinds(self) -> Collection[str]:
        return self._lanes.keys()

    def count_uses(self, factor: float, batches: int | None) -> int:
        """For the next source batch. Over `batches` of them, the counts add up to `echoed_length`."""
        self._credit += Fraction(echoed_length(factor, batches), batches) if batches else _exact(factor)
        uses, self._credit = divmod(self._credit, 1)
        return uses

    def add(self, step: Step, items: Sequence[Any], uses: int) -> None:
        lanes = self._lanes.setdefault(step.kind, [])
        lanes += ([] for _ in range(step.rows - len(lanes)))
        for lane, item in zip(lanes, items):
            lane += [item] * uses
        self.steps += [step] * uses
        self.examples += step.examples * uses
        self.nbytes += step.nbytes * uses

    def draw(self) -> tuple[Step, list[Any]]:
        step = _take(self.steps, self._rng.random())
        lanes = self._lanes[step.kind]
        items = list(map(_take, lanes, self._rng.random(step.rows).tolist()))
        if not lanes[0]:
            del self._lanes[step.kind]
        self.examples -= step.examples
        self.nbytes -= step.nbytes
        return step, items

    def state_dict(self) -> dict[str, Any]:
        return {
            "rng": self._rng.bit_generator.state,
            "credit": self._credit.as_integer_ratio(),
            "lanes": _copy_lanes(self._lanes),
            "steps": list(map(tuple, self.steps)),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state, self._credit = state["rng"], Fraction(*state["credit"])
        self._lanes, self.steps = _copy_lanes(state["lanes"]), [Step(*step) for step in state["steps"]]
        self.examples = sum(step.examples for step in self.steps)
        self.nbytes = sum(step.nbytes for step in self.steps)


def _take(pool: list[Any], position: float) -> Any:
    index = int(position * len(pool))
    pool[index], pool[-1] = pool[-1], pool[index]
    return pool.pop()


def _copy_lanes(lanes: dict[str, list[list[Any]]]) -> dict[str, list[list[Any]]]:
    return {kind: list(map(list, of_kind)) for kind, of_kind in lanes.items()}
