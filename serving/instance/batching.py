"""Which requests of a batch may share a call of the handler.

It is settled before the call, since a handler that is not idempotent gets no second try.
"""

import itertools
import logging
from collections.abc import Hashable, Iterator
from typing import Any

from ..handlers.context import RequestProcessor
from ..handlers.rows import TensorRow
from ..transport.wire import Reply, Request
from .loading import Handler

log = logging.getLogger("torchkiln.serve")


class Task:
    """A request inside an instance."""

    __slots__ = "body", "examples", "has_streamed", "is_for_route", "number", "processor", "reply", "request", "row"

    row: Any
    body: Any  # What an envelope has opened.
    examples: list[Any]  # What the handler is given: the row, or what the envelope held.
    processor: RequestProcessor

    def __init__(self, number: int, request: Request) -> None:
        self.number, self.request = number, request
        self.has_streamed = self.is_for_route = False
        self.reply: Reply | None = None

    @property
    def is_prediction(self) -> bool:
        return self.request.kind != "describe" and not self.is_for_route


class Batcher:
    def __init__(self, handler: Handler, has_envelope: bool) -> None:
        self._handler, self._has_envelope = handler, has_envelope
        # What a handler does with its rows, and how many results it gives for them, shows only in a call.
        self._needs_trial = has_envelope or handler.batch_keys is not None
        self._keeps_count = True

    def note_answer(self, examples: int, results: int) -> None:
        self._needs_trial = False
        self._keeps_count &= examples == results

    def groups(self, tasks: list[Task]) -> Iterator[list[Task]]:
        """Each group must have run before the next is asked for."""
        if self._handler.has_routes:
            yield from ([task] for task in tasks if task.is_for_route)
            tasks = [task for task in tasks if not task.is_for_route]
        while tasks and (self._needs_trial or not self._keeps_count):
            yield tasks[:1]
            tasks = tasks[1:]
        groups: dict[Hashable, list[Task]] = {}
        for task, key in zip(tasks, self._keys(tasks)):
            groups.setdefault(task if key is None else key, []).append(task)
        yield from groups.values()

    def _keys(self, tasks: list[Task]) -> list[Hashable]:
        if len(tasks) < 2:
            return [None] * len(tasks)
        keys = self._handlers_keys([example for task in tasks for example in task.examples])
        if self._has_envelope:
            each = iter(keys)
            keys = [self._common(set(itertools.islice(each, len(task.examples))), task) for task in tasks]
        if tasks[0].request.kind == "tensors":
            keys = [None if key is None else (key, _signature(task.row)) for key, task in zip(keys, tasks)]
        return keys

    def _handlers_keys(self, examples: list[Any]) -> list[Hashable]:
        if not self._handler.batch_keys:
            return [True] * len(examples)
        try:
            keys = list(self._handler.batch_keys(examples))
            hash(tuple(keys))
            if len(keys) != len(examples):
                raise ValueError(f"It returned {len(keys)} keys for {len(examples)} rows.")
        except Exception:  # It is the handler's code.
            log.exception("The handler's batch_keys failed, so each request runs alone.")
            return [None] * len(examples)
        return keys

    def _common(self, keys: set[Hashable], task: Task) -> Hashable:
        # Handlers index the context by example, which would reach a neighbour's headers. The built-in ones do not.
        may_share = len(task.examples) == 1 or self._handler.is_built_in
        return keys.pop() if may_share and len(keys) == 1 else None


def _signature(row: Any) -> Hashable:
    """Joining arrays of different datatypes would convert them without a word."""
    if not isinstance(row, TensorRow):
        return None
    return frozenset((name, getattr(each, "dtype", None)) for name, each in row.inputs.items())
