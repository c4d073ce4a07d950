"""Runs the inputs of overlapping requests in batches of nearly equal length, so that little time goes to padding."""

import heapq
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, wait
from typing import Any, NamedTuple

from ..context import ClientLeft, Context

_MAX_TOKENS = 2048  # In a batch, with its padding. More would leave the caches, and gain nothing.
_CALL_TOKENS = 48  # A call of the model costs about as much as this much padding.
_PLANNED_INPUTS = 256
_TOKENS_A_SECOND = 5000  # It need not be true: it only says for how long a large request lets small ones pass.


class _Input(NamedTuple):
    due: float
    tokens: int
    number: int
    value: Any
    result: Future[Any]


def by_length(lengths: Sequence[int]) -> Iterator[slice]:
    """Cuts ascending lengths into the batches that cost least, counting padding and calls."""
    costs, starts = [0], [0]
    for end, longest in enumerate(lengths, 1):
        candidates = range(max(end - max(_MAX_TOKENS // longest, 1), 0), end)
        cost, start = min((costs[start] + (end - start) * longest + _CALL_TOKENS, start) for start in candidates)
        costs.append(cost)
        starts.append(start)
    end = len(lengths)
    while end:
        yield slice(starts[end], end)
        end = starts[end]


class LengthBatcher:
    """A request is due when it would be done if it ran alone, and those that are due first run first."""

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._run, self._arrivals = run, queue.SimpleQueue[list[_Input]]()
        self._numbers, self._batches_done = itertools.count(), 0
        threading.Thread(target=self._serve, name="kiln-batcher", daemon=True).start()

    def map(self, values: Sequence[Any], lengths: Sequence[int], context: Context | None = None) -> list[Any]:
        due, seen = time.monotonic() + sum(lengths) / _TOKENS_A_SECOND, self._batches_done
        inputs = [_Input(due, tokens, next(self._numbers), value, Future()) for tokens, value in zip(lengths, values)]
        self._arrivals.put(inputs)
        results = [each.result for each in inputs]
        if context:
            context.on_abandoned(lambda: [each.cancel() for each in results])
        while wait(results, timeout=0.25).not_done:
            if context and seen != (seen := self._batches_done):
                context.keep_alive()
        try:
            return [each.result() for each in results]
        except CancelledError:
            raise ClientLeft from None

    def _serve(self) -> None:
        waiting: list[_Input] = []
        while True:
            while not (waiting and self._arrivals.empty()):
                for each in self._arrivals.get():
                    heapq.heappush(waiting, each)
            first = [heapq.heappop(waiting) for _ in range(min(len(waiting), _PLANNED_INPUTS))]
            first.sort(key=lambda each: each.tokens)
            plan = sorted((first[part] for part in by_length([each.tokens for each in first])), key=min, reverse=True)
            while plan:
                if batch := [each for each in plan.pop() if each.result.set_running_or_notify_cancel()]:
                    self._run_batch(batch)
                    self._batches_done += 1
                if not self._arrivals.empty():
                    break
            for each in itertools.chain.from_iterable(plan):
                heapq.heappush(waiting, each)

    def _run_batch(self, batch: list[_Input]) -> None:
        try:
            results = self._run([each.value for each in batch])
        except Exception as error:  # The requests raise it.
            for each in batch:
                each.result.set_exception(error)
        else:
            for each, result in zip(batch, results):
                each.result.set_result(result)
