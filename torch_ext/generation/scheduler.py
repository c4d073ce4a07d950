"""Continuous batching: one thread runs the steps of all sequences, for as long as there are any.

Callers only submit and cancel, so an interrupt in one of them cannot leave a step half done.
"""

import atexit
import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..graph.sampling import NO_TOKEN
from ..system import at_fork
from .pages import PagePool
from .sequences import Sequence, Span
from .steps import Stepper, mask_words

MAX_RUNNING = 64
_CHUNK_BESIDE_STREAMS = 64  # A prompt's tokens in a step that others are waiting for.
_MAX_LOGITS_ROWS = 64
_MAX_GUESSING_ROWS = 8  # A larger step is bound by arithmetic, and then guesses are not free.
_THREAD_NAME = "kiln-engine"


class Scheduler:
    def __init__(self, stepper: Stepper, pool: PagePool) -> None:
        self.stepper, self.pool, self.description = stepper, pool, stepper.programs.description
        self.steps = 0
        self._start_afresh()
        _SCHEDULERS.add(self)

    def _start_afresh(self) -> None:
        self._lock, self._is_busy = threading.RLock(), False
        self.running: list[Sequence] = []  # They have pages. The oldest is first.
        self.waiting: deque[Sequence] = deque()
        self._abandoned: deque[Sequence] = deque()
        self._thread: threading.Thread | None = None  # The latest.
        self._is_serving = False

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False

    def submit(self, sequences: list[Sequence]) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("allowed_tokens cannot call the engine, which is waiting for it.")
        with self._locked():
            self.waiting += sequences
            if not self._is_serving:
                thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
                thread.start()
                self._thread, self._is_serving = thread, True

    def claim_memory(self) -> None:
        with self._locked():
            self.stepper.touch(self.pool.touched)

    def cancel(self, sequence: Sequence) -> None:
        """A step that is under way may still write to its pages, but only a later one can give them to another."""
        with self._lock:
            if self._is_busy:  # The garbage collector is closing a stream, in the middle of this thread's own work.
                return self.abandon(sequence)
            with self._locked():
                return self._finish(sequence, "cancelled")

    def abandon(self, sequence: Sequence) -> None:
        """Cancels it before the next step, and takes no lock."""
        if not sequence.ended.is_set():
            self._abandoned.append(sequence)

    @torch.no_grad()
    def _serve(self) -> None:
        spans: list[Span] = []
        while True:
            try:
                if spans:
                    results, logits = self.stepper.step(spans)
                    self.steps += 1
                with self._lock:  # Not `_locked`, which would be a tenth of a step's Python.
                    self._is_busy = True
                    try:
                        if spans:
                            self._advance(spans, results.tolist(), logits)
                        spans, admitted = self._plan()
                        if not spans:
                            self._is_serving = False
                            return
                    finally:
                        self._is_busy = False
                for number, span in enumerate(spans):
                    if span.sequence in admitted:
                        self.stepper.encode(span.sequence, span.source_pages)
                    if span.sampled and (span.sequence.choices or span.sequence.settings.allowed_tokens):
                        spans[number] = self._masked(span)
            except Exception as error:  # The callers raise it.
                with self._locked():
                    for sequence in self.running[:] or [*self.waiting]:
                        self._finish(sequence, "error", error)
                    self.pool.forget()
                spans = []

    def _masked(self, span: Span) -> Span:
        sequence, vocabulary = span.sequence, self.description.vocabulary
        try:
            if sequence.choices or not (hook := sequence.settings.allowed_tokens):
                return span._replace(mask=mask_words(sequence.choices[0], vocabulary))
            return span._replace(mask=mask_words(hook(sequence.tokens[sequence.prompt_length :].tolist()), vocabulary))
        except BaseException as error:  # The user's function ends its own sequence alone, whose caller raises this.
            with self._locked():
                self._finish(sequence, "error", error)
            return span

    def _plan(self) -> tuple[list[Span], list[Sequence]]:
        """The next step, and the sequences whose sources are to be encoded first."""
        while self._abandoned:
            self._finish(self._abandoned.pop(), "cancelled")
        for sequence in self.running:  # It loses only those that are still to come.
            while not self.pool.grow(sequence, len(sequence.tokens)):
                if self._preempt_youngest() is sequence:
                    break
        decoding = [each for each in self.running if len(each.tokens) - each.computed == 1]
        spans = [self._span(each, 1, _MAX_GUESSING_ROWS // len(decoding) - 1) for each in decoding]
        if len(spans) == len(self.running) and not self.waiting:
            return spans, []
        room = self.description.max_rows - sum(len(span.tokens) for span in spans)
        room, admitted = min(room, _CHUNK_BESIDE_STREAMS) if spans else room, list[Sequence]()
        prompts = deque(each for each in self.running if len(each.tokens) - each.computed > 1)
        while room > 0 and (prompt := prompts.popleft() if prompts else self._admit(admitted)):
            spans.append(self._span(prompt, room if prompt.logits is None else min(room, _MAX_LOGITS_ROWS), 0))
            room -= len(spans[-1].tokens)
        return spans, admitted

    def _preempt_youngest(self) -> Sequence:
        """It will be computed again, from whatever of its pages is still there."""
        self.waiting.appendleft(sequence := self.running.pop())
        self.pool.release(sequence)
        return sequence

    def _admit(self, to_encode: list[Sequence]) -> Sequence | None:
        while self.waiting and self.waiting[0].ended.is_set():
            self.waiting.popleft()
        has_place = len(self.running) < min(MAX_RUNNING, self.description.max_rows // 2)
        # A spare page for each running sequence keeps the newcomer from being preempted at once.
        if not (self.waiting and has_place and self.pool.admit(self.waiting[0], reserve=len(self.running))):
            return None
        self.running.append(sequence := self.waiting.popleft())
        if len(sequence.tokens) == sequence.prompt_length:
            sequence.reused = sequence.computed
        if sequence.source is not None:
            to_encode.append(sequence)
        return sequence

    def _span(self, sequence: Sequence, rows: int, guesses: int) -> Span:
        start, known = sequence.computed, len(sequence.tokens)
        tokens = sequence.tokens[start : start + rows]
        # Every layer stores a step's keys before it attends, so a later span of this very step may share these pages.
        self.pool.publish(sequence, start + len(tokens))
        sampled = len(tokens) if sequence.logits is not None else int(start + len(tokens) == known)
        if guesses > 0 and sequence.lookup and not sequence.choices and (left := sequence.limit - known - 1) > 0:
            guessed = sequence.lookup.guess(sequence.tokens, min(guesses, left))
            if guessed and self.pool.grow(sequence, known + len(guessed)):
                tokens, sampled = tokens + guessed, sampled + len(guessed)
        return Span(sequence, start, tokens, sampled, sequence.pages, sequence.source_pages)

    def _advance(self, spans: list[Span], results: list[list[float]], logits: Tensor) -> None:
        row = 0
        for span in spans:
            sequence, rows, row = span.sequence, slice(row, row + span.sampled), row + span.sampled
            if sequence.finish_reason:
                continue
            sequence.computed = min(span.position + len(span.tokens), len(sequence.tokens))
            if sequence.logits is not None:
                sequence.logits[span.position : sequence.computed] = logits[rows]
                if sequence.computed == len(sequence.tokens):
                    self._finish(sequence, "length")
            elif span.sampled:
                self._accept(sequence, results[rows], span.tokens[len(span.tokens) - span.sampled + 1 :].tolist())

    def _accept(self, sequence: Sequence, results: list[list[float]], guesses: list[int]) -> None:
        """A row counts if the guesses before it are the tokens that were chosen."""
        accepted = 0
        for result in results:
            if (token := int(result[0])) == NO_TOKEN:
                return self._finish(sequence, "error", RuntimeError(self._why_no_token()))
            sequence.tokens.append(token)
            if sequence.choices:
                return sequence.follow_preamble(sequence.choices[1:])
            sequence.results.put(result)
            if token in sequence.settings.stops or len(sequence.tokens) == sequence.limit:
                self.pool.publish(sequence, sequence.computed)
                return self._finish(sequence, "stop" if token in sequence.settings.stops else "length")
            if guesses[accepted : accepted + 1] != [token]:
                break
            accepted, sequence.computed = accepted + 1, sequence.computed + 1
        if guesses and sequence.lookup:
            sequence.lookup.learn(len(guesses), accepted)
        return None

    def _why_no_token(self) -> str:
        advice = " Keys or values beyond 65,504 need cache_dtype=torch.float32." * (
            "16" in self.description.cache_dtype
        )
        return f"No token can be chosen: none is allowed, or the model's logits are NaN or infinite.{advice}"

    def _finish(self, sequence: Sequence, reason: str, error: BaseException | None = None) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
        sequence.end(reason, error)

    def stop(self) -> None:
        with self._locked():
            for sequence in (*self.running, *self.waiting):
                self._finish(sequence, "cancelled")

    def after_fork(self) -> None:
        """The child has neither the thread nor the callers."""
        sequences = *self.running, *self.waiting
        self._start_afresh()
        self.pool = PagePool(self.pool.count) if sequences else self.pool


_SCHEDULERS: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _for_each(method: Callable[[Scheduler], None]) -> None:
    for scheduler in list(_SCHEDULERS):
        method(scheduler)


@atexit.register
def _stop_all() -> None:
    """Python would end a thread in the middle of a native call, or while it frees an engine that nobody holds."""
    _for_each(Scheduler.stop)
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            thread.join()


at_fork(after_in_child=lambda: _for_each(Scheduler.after_fork))
