"""Runs the inputs of overlapping requests in batches of nearly equal length, so that little time goes to padding."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

from ..context import ClientLeft, Context

_MAX_TOKENS = 2048  # In a batch, with its padding. More would leave the caches, and gain nothing.
_CALL_TOKENS = 48  # A call of the model costs about as much as this much padding.


class _Input(NamedTuple):
    tokens: int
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
    def __init__(self, run: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._run, self._arrivals = run, queue.SimpleQueue[list[_Input]]()
        threading.Thread(target=self._serve, name="kiln-batcher", daemon=True).start()

    def map(self, values: Sequence[Any], lengths: Sequence[int], context: Context | None = None) -> list[Any]:
        inputs = [_Input(tokens, value, Future()) for tokens, value in zip(lengths, values)]
        self._arrivals.put(inputs)
        if context:
            context.on_abandoned(lambda: [each.result.cancel() for each in inputs])
        try:
            return [each.result.result() for each in inputs]
        except CancelledError:
            raise ClientLeft from None

    def _serve(self) -> None:
        while waiting := self._arrivals.get():
            while not self._arrivals.empty():
                waiting = waiting + self._arrivals.get()
            waiting = sorted(waiting, key=lambda each: each.tokens)
            for part in by_length([each.tokens for each in waiting]):
                if batch := [each for each in waiting[part] if each.result.set_running_or_notify_cancel()]:
                    self._run_batch(batch)

    def _run_batch(self, batch: list[_Input]) -> None:
        try:
            results = self._run([each.value for each in batch])
        except Exception as error:  # The requests raise it.
            for each in batch:
                each.result.set_exception(error)
        else:
            for each, result in zip(batch, results):
                each.result.set_result(result)
