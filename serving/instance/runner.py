"""Runs one batch through the handler."""

import contextvars
import copy
import functools
import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from ..archives.pinned import pinned
from ..archives.pinning import Pins
from ..config.samples import Sample, read_sample
from ..errors import ServingError
from ..handlers.context import ClientLeft, Context, RequestProcessor
from ..handlers.metrics import MetricTypes
from ..transport.wire import (
    CLIENT_LEFT,
    SEQUENCE_ID,
    URL_PATH,
    Batch,
    Chunks,
    Launch,
    Ledger,
    Reply,
    Request,
    Results,
    error_reply,
)
from . import bodies, replies
from .batching import Batcher, Task
from .envelopes import Envelope
from .loading import load_handler, why_left_to_eager

log = logging.getLogger("torchkiln.serve")

_SENT = error_reply(500, "The answer went out ahead of its batch.")
_SIGN_OF_LIFE_SECONDS = 0.5
CALLED: contextvars.ContextVar[list[Task]] = contextvars.ContextVar("called")  # For the log.


class Runner:
    def __init__(self, launch: Launch, ledger: Ledger, send: Callable[[Chunks], None]) -> None:
        self._recipe = recipe = launch.recipe
        self._ledger, self._send, self._is_sequential = ledger, send, launch.has_sequences
        self._alive_at = 0.0
        self._on_abandoned: list[Callable[[], Any]] = []
        self._notifying = threading.Lock()
        self._running: list[Task] = []
        self.context = Context(
            recipe.name,
            recipe.folder,
            recipe.manifest,
            recipe.batch_size,
            launch.gpu,
            limit_max_image_pixels=recipe.limits_image_pixels,
            model_yaml_config=yaml.safe_load(recipe.config),
        )
        for kind, name, unit, dimensions in recipe.declared_metrics:
            self.context.metrics.add_metric_to_cache(name, unit, dimensions, MetricTypes(kind))
        self._envelope = Envelope(recipe.envelope, recipe) if recipe.envelope else None
        with pinned(pins := Pins.from_json(recipe.pins) if recipe.pins else None):
            self._handler = handler = load_handler(recipe, pins, self.context, launch.overlap == "threads")
        self.not_compiled = handler.not_compiled
        self._batcher = Batcher(handler, self._envelope is not None)
        by_default = handler.is_built_in or handler.declares_idempotent
        self.is_idempotent = by_default if launch.is_idempotent is None else launch.is_idempotent
        self.is_idempotent &= not launch.has_sequences
        self.context.on_chunks, self.context.is_abandoned = self._stream, self._is_abandoned
        self.context.on_progress = self._show_life

    def fork(self) -> "Runner":
        """For one call beside others."""
        twin = copy.copy(self)
        twin.context = context = copy.copy(self.context)
        context.on_chunks, context.is_abandoned, context.on_progress = twin._stream, twin._is_abandoned, twin._show_life
        context.on_abandoned, twin._on_abandoned = twin._call_when_abandoned, []
        return twin

    def notify_abandoned(self) -> None:
        with self._notifying:
            callbacks, self._on_abandoned = self._on_abandoned, []
        for callback in callbacks:
            try:
                callback()
            except Exception:  # It is the handler's code.
                log.exception("A function that was given to on_abandoned failed.")

    def warm_up(self) -> Iterator[None]:
        """Yields after each batch. Every size runs, since a compiled graph may hold for only some of them."""
        samples, largest = self.samples(), self._recipe.batch_size
        # The second size that the compiler sees is the one that it tunes its general graph for.
        for size in dict.fromkeys([1, largest, *range(2, largest)]):
            for rehearse in samples:
                rehearse(size)
                yield
        if samples and self._recipe.compile_options is not None:
            self.not_compiled = self.not_compiled or why_left_to_eager()

    def samples(self) -> list[Callable[..., None]]:
        """For each warm-up file, a function that runs it in a batch of some size."""
        paths = [Path(self._recipe.folder, file) for file in self._recipe.warmup]
        return [functools.partial(self._rehearse, path.name, read_sample(path)) for path in paths]

    def _rehearse(self, name: str, sample: Sample, size: int = 1) -> None:
        parts = [("body", sample.media_type, sample.body)]
        tasks = [Task(0, Request(f"warm-up-{number}", sample.kind, {}, parts)) for number in range(size)]
        try:
            for task in tasks:
                self._read(task)
            for group in self._batcher.groups(tasks):
                self._call(group)
        except Exception as error:
            error.add_note(f"This was the warm-up with {name}, in a batch of {size}.")
            raise
        self.context.metrics.take_updates()

    def run(self, batch: Batch) -> Results:
        started = time.perf_counter()
        call_sizes: list[int] = []
        if len(batch.requests) == 1:  # With a small model, what this saves shows.
            if self._admit(task := Task(batch.first, batch.requests[0])):
                self._run_together([task], call_sizes)
            answers = [task.reply or _SENT]
        else:
            tasks = list(map(Task, itertools.count(batch.first), batch.requests))
            self._run_groups(self._batcher.groups(list(filter(self._admit, tasks))), call_sizes)
            answers = [task.reply or _SENT for task in tasks]
        seconds = time.perf_counter() - started
        return Results(batch.first, answers, self.context.metrics.take_updates(), seconds, call_sizes)

    def open(self, batch: Batch) -> Task:
        """A request that is to be run by `step`."""
        self._admit(task := Task(batch.first, *batch.requests))
        return task

    def step(self, tasks: list[Task]) -> None:
        """One call. A request gets its reply once the handler's `stopping_criteria` say so, and until then a chunk."""
        for task in tasks:
            task.reply = None if self._ledger.start(task.number) else CLIENT_LEFT
        routed = [task for task in tasks if not task.reply and task.is_for_route]
        self._run_groups(([task] for task in routed[:1]), [])
        if not (running := [task for task in tasks if not (task.reply or task.is_for_route)]):
            return
        self._running = running
        try:
            results, criteria = self._call(running), self.context.stopping_criteria
            ends = [not criteria or criteria[index](each) is not False for index, each in enumerate(results)]
            self._stream({index: each for index, each in enumerate(results) if not ends[index]})
        except (Exception, ClientLeft) as error:  # Whatever a handler raises is its requests' answer.
            _exit_if_gpu_is_lost()
            failure = CLIENT_LEFT if isinstance(error, ClientLeft) else replies.of_failure(error, len(running))
            for task in running:
                task.reply = failure
        else:
            for task, result in itertools.compress(zip(running, results), ends):
                task.reply = self._reply(task, [result])
        self._running = []

    def _admit(self, task: Task) -> bool:
        """False if the handler need not see it. Then it has its reply."""
        try:
            self._read(task)
        except Exception as error:  # Whatever is wrong with one request must not reach its neighbours.
            task.reply = replies.of_failure(error, 1)
            return False
        if not task.examples:
            task.reply = self._reply(task, [])
        return not task.reply

    def _read(self, task: Task) -> None:
        request = task.request
        row, properties = {}, {}
        if request.kind == "tensors":
            from . import open_inference  # With NumPy, which a handler may have no use for.

            tensors = open_inference.read(request, self._recipe)
        else:
            tensors = None
        for name, media_type, value in request.parts:
            properties[name] = {"content-type": media_type}
            if tensors is None:
                row[name] = bodies.decode(media_type, value) if self._recipe.decodes_input else bytearray(value)
        task.row, task.processor = tensors or row, RequestProcessor(properties | request.headers)
        task.is_for_route = self._handler.has_routes and bool(request.headers.get(URL_PATH))
        if self._is_sequential:
            task.processor.add_response_property(SEQUENCE_ID, request.headers.get(SEQUENCE_ID, ""))
        if self._envelope and task.is_prediction:
            task.body, task.examples = self._envelope.open(task.row)
        else:
            task.examples = [task.row]

    def _run_groups(self, groups: Iterable[list[Task]], call_sizes: list[int]) -> None:
        previous: list[Task] = []
        for group in groups:
            if previous:  # Its answers must not wait for the next call, which may be slow or kill the process.
                self._send_early(previous)
            previous = group
            if suspects := self._run_together(group, call_sizes):
                # Each is read anew, since the handler may have changed its row.
                self._run_groups(([task] for task in suspects if self._admit(task)), call_sizes)

    def _run_together(self, group: list[Task], call_sizes: list[int]) -> list[Task]:
        """Gives each its reply. Returns those that are to run again alone, since any of them may be the cause."""
        running = []
        for task in group:
            if self._ledger.start(task.number):
                running.append(task)
            else:
                task.reply = CLIENT_LEFT
        if not running:
            return []
        call_sizes.append(len(running))
        self._running = running
        try:
            results = self._call(running)
        except (Exception, ClientLeft) as error:  # Whatever a handler raises is its requests' answer.
            return self._fail(running, error)
        finally:
            self._running = []
        if len(running) == 1:
            running[0].reply = self._reply(running[0], results)
            return []
        end = 0
        for task in running:
            start, end = end, end + len(task.examples)
            task.reply = self._reply(task, results[start:end])
        return []

    def _call(self, tasks: list[Task]) -> list[Any]:
        context, examples, ids, processors = self.context, [], {}, []
        for index, task in enumerate(tasks):
            examples += task.examples
            ids[index] = task.request.id
            processors.append(task.processor)
        count = len(examples)
        context.request_ids = context.metrics.request_ids = ids
        context.request_processor = processors
        CALLED.set(tasks)
        results = self._handler.handle(examples, context)
        if not isinstance(results, list):
            log.error("The handler returned a %s. It must return a list.", type(results).__name__)
            raise ServingError("Invalid model predict output", 503)
        if len(results) != count and not (len(tasks) == 1 and self._envelope and self._envelope.takes_any_count):
            log.error("The handler returned %d results for %d requests.", len(results), count)
            raise ServingError("number of batch response mismatched", 503)
        if tasks[0].is_prediction:
            self._batcher.note_answer(count, len(results))
        return results

    def _fail(self, tasks: list[Task], error: BaseException) -> list[Task]:
        has_stopped = isinstance(error, ClientLeft) and all(self._ledger.is_abandoned(task.number) for task in tasks)
        reply = CLIENT_LEFT if has_stopped else replies.of_failure(error, len(tasks))
        _exit_if_gpu_is_lost()
        may_rerun = self.is_idempotent and len(tasks) > 1
        for task in tasks:
            task.reply = None if may_rerun and not task.has_streamed else reply
        return [task for task in tasks if not task.reply]

    def _reply(self, task: Task, results: list[Any], is_chunk: bool = False) -> Reply:
        try:
            if self._envelope and not is_chunk and task.is_prediction:
                refusals = [each for each in results if isinstance(each, Exception)]
                results = refusals or [self._envelope.close(results, task.body, task.request)]
            return replies.of_result(
                results[0], task.row, task.request, task.processor, self._recipe, task.has_streamed
            )
        except ServingError as error:
            return error_reply(error.status, str(error))
        except Exception:  # A result may be any object, and its neighbours must get their answers.
            log.exception("The handler's result cannot be sent.")
            return error_reply(503, "Unsupported model output data type.")

    def _send_early(self, tasks: list[Task]) -> None:
        self._send(Chunks({task.number: task.reply for task in tasks if task.reply}, are_last=True))
        for task in tasks:
            task.reply = None

    def _stream(self, results: dict[int, Any]) -> None:
        chunks, running = {}, self._running
        for index, result in results.items() if running else ():  # A warm-up has nobody to stream to.
            task = running[index]
            task.has_streamed = True
            if not self._ledger.is_abandoned(task.number):
                chunks[task.number] = self._reply(task, [result], is_chunk=True)
        if chunks:
            self._send(Chunks(chunks))

    def _show_life(self) -> None:
        if self._running and (now := time.monotonic()) - self._alive_at > _SIGN_OF_LIFE_SECONDS:
            self._alive_at = now
            self._send(Chunks({}))

    def _call_when_abandoned(self, callback: Callable[[], Any]) -> None:
        with self._notifying:
            self._on_abandoned.append(callback)
        if self._is_abandoned(0):
            self.notify_abandoned()

    def _is_abandoned(self, index: int) -> bool:
        running = self._running
        return index < len(running) and self._ledger.is_abandoned(running[index].number)


def _exit_if_gpu_is_lost() -> None:
    """After a device-side assert or an illegal access, CUDA fails every later call of the process."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            sys.exit(f"The worker exits, because it can no longer use its GPU: {error}")
