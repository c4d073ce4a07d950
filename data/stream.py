"""The echoed batches of one pass, or of pass after pass.

Every decision is made in the caller's thread, in an order that timing cannot change. Other threads only read the source
and make the batches that have been decided on. So a seed repeats a run, and a state is whole at any step.
"""

import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import source, trees
from .fields import count_examples
from .forks import without_forks
from .orders import Form, Order, make_batch
from .pacing import Window
from .plan import Plan, Step
from .readahead import device_setter
from .settings import Settings
from .source import Fresh, Pass
from .splitter import Splitter
from .stats import Stats

MIXED_BATCHES = 8  # The default buffer holds the echoes of this many source batches.
_STEPS_AHEAD = 2


class Stream:
    def __init__(
        self,
        loader: Iterable[Any],
        settings: Settings,
        stats: Stats,
        splitter: Splitter,
        epoch: int,
        is_endless: bool,
        sets_epochs: bool,
    ) -> None:
        self._loader, self._settings, self._stats, self._splitter = loader, settings, stats, splitter
        self._is_endless, self._sets_epochs = is_endless, sets_epochs
        self._source_length = None if is_endless or settings.is_auto else source.length_of(loader)
        self._plan = Plan([settings.seed, epoch])
        self._forms: dict[str, Form] = {}
        self._factor = stats.factor
        self._changes: list[tuple[int, float]] = []  # Factors to come, each with the step that it starts at.
        self._served = 0
        self._ahead: deque[tuple[Order, Future[Any] | None]] = deque()
        self._maker: ThreadPoolExecutor | None = None
        self._pass: Pass | None = None
        self._straggler: threading.Thread | None = None
        self._pass_number = epoch
        self._bookmark: dict[str, Any] | None = None  # Of a pass that is under way but not open.
        self._between_passes: dict[str, Any] | None = None  # Where the source stands, once a pass has ended.
        self._is_drained = False
        self.window = Window()

    def next(self, steps_left: int | None) -> tuple[Any, int] | None:
        """A batch and its number of examples, or None at the end. It prepares no more than `steps_left` batches."""
        if self._pass:
            self._pass.resume()
        if not self._ahead:
            if self._is_plain():
                return self._next_as_it_is()
            if not self.plan_step(may_wait=True):
                return None
        order, made = self._ahead.popleft()
        self._served += 1
        room = min(self._settings.prefetch, _STEPS_AHEAD, _STEPS_AHEAD if steps_left is None else steps_left - 1)
        while len(self._ahead) < room and not self._is_plain() and self.plan_step(may_wait=False):
            pass
        return make_batch(order, self._settings) if made is None else made.result(), order.examples

    def skip_to(self, step: int) -> None:
        while self._served < step and self.next(steps_left=1):
            pass

    def change_factor(self, factor: float) -> None:
        """From a step that no rank can have planned yet."""
        self._changes.append((self._served + _STEPS_AHEAD, factor))

    def plan_step(self, may_wait: bool) -> bool:
        self._update_factor()
        while not self._is_drained and self._has_room():
            if not may_wait and not (self._pass and self._pass.is_ready):
                return False
            if fresh := self._take():
                self._admit(fresh)
        if not self._plan.steps:
            return False
        step, items = self._plan.draw()
        order = Order(self._forms[step.kind], items, step.examples)
        if step.kind not in self._plan.kinds:
            del self._forms[step.kind]
        self._ahead.append((order, self._start_making(order)))
        return True

    def pause(self) -> None:
        """Ends the threads, and keeps the place in the source."""
        if self._pass:
            self._pass.pause()
        if self._maker:
            self._maker.shutdown()
            self._maker = None

    def close(self) -> None:
        """Also lets go of the source's iterator. The state can still be saved."""
        self.pause()
        if self._pass:
            self._straggler = self._pass.close()
            self._bookmark, self._pass = self._pass.bookmark, None

    def hand_over(self) -> None:
        """Closes, and waits for the last read however long it takes: it would steal a batch from the next pass."""
        self.close()
        self._wait_for_straggler()

    def _wait_for_straggler(self) -> None:
        if self._straggler:
            self._straggler.join()

    def _update_factor(self) -> None:
        while self._changes and self._changes[0][0] <= self._served + len(self._ahead):
            self._factor = self._changes.pop(0)[1]

    def _is_plain(self) -> bool:
        self._update_factor()
        return self._factor == 1 and self._settings.transform is None and not self._plan.steps

    def _next_as_it_is(self) -> tuple[Any, int] | None:
        while not self._is_drained:
            if fresh := self._take():
                if self._settings.is_auto and self._settings.level == "example" and not self._served:
                    self._splitter.take(fresh)  # Fails now, and not hours later when loading first slows down.
                self._served += 1
                self._stats.fresh_examples += (examples := count_examples(fresh.batch, fresh.batch_size))
                return fresh.batch, examples
        return None

    def _has_room(self) -> bool:
        plan, settings = self._plan, self._settings
        if not plan.steps:
            return True
        if self._factor == 1 or plan.nbytes + plan.steps[-1].nbytes * self._factor > settings.buffer_bytes:
            return False
        if settings.buffer is None:
            return settings.level == "example" and len(plan.steps) < MIXED_BATCHES * self._factor
        return plan.examples < settings.buffer

    def _take(self) -> Fresh | None:
        """None at the end of a pass."""
        if self._pass is None:
            self._pass = self._open_pass()
        started = time.perf_counter()
        fresh = self._pass.take()
        self.window.waiting_seconds += time.perf_counter() - started
        if fresh:
            self.window.batches += 1
            self.window.loading_seconds += fresh.seconds
            return fresh
        if self._is_endless and not self._pass.bookmark["taken"]:
            raise ValueError("The source gave no batch in a new pass. To keep its length, it must be able to restart.")
        self._pass.close()
        self._pass, self._is_drained, self._pass_number = None, not self._is_endless, self._pass_number + 1
        self._between_passes = source.position_between_passes(self._loader)
        return None

    def _open_pass(self) -> Pass:
        self._wait_for_straggler()
        started = time.perf_counter()
        if self._sets_epochs:
            source.announce_epoch(self._loader, self._pass_number)
        opened = Pass(self._loader, self._settings.prefetch, self._splitter.prepare, self._bookmark)
        self._bookmark = self._between_passes = None
        self.window.seconds -= time.perf_counter() - started  # Starting workers says nothing about their pace.
        return opened

    def _admit(self, fresh: Fresh) -> None:
        pieces = self._splitter.take(fresh) if self._splitter.is_needed(self._factor) else None
        items: list[Any]
        if pieces and self._settings.mixes(self._factor):
            is_whole, items = False, pieces.examples
        else:
            is_whole, items = True, [pieces.examples if pieces else fresh.batch]
        examples = len(pieces.examples) if pieces else count_examples(fresh.batch, fresh.batch_size)
        kind = f"{is_whole} {pieces and pieces.kind}"
        is_pinned = any(map(trees.is_pinned, trees.leaves(fresh.batch)))
        self._forms[kind] = Form(pieces and pieces.layout, is_pinned, is_whole)
        uses = self._plan.count_uses(self._factor, self._source_length)
        self._plan.add(Step(kind, len(items), examples, trees.count_bytes(fresh.batch)), items, uses)
        self._stats.fresh_examples += examples

    def _start_making(self, order: Order) -> Future[Any] | None:
        if not self._settings.prefetch:
            return None
        self._maker = self._maker or ThreadPoolExecutor(1, "kiln-echo-maker", device_setter())
        return self._maker.submit(without_forks()(make_batch), order, self._settings)

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": self._plan.state_dict(),
            "forms": {kind: form.plain() for kind, form in self._forms.items()},
            "ahead": [(order.form.plain(), order.items, order.examples) for order, _ in self._ahead],
            "factor": self._factor,
            "changes": list(self._changes),
            "served": self._served,
            "pass_number": self._pass_number,
            "bookmark": dict(self._pass.bookmark) if self._pass else self._bookmark,
            "between_passes": self._between_passes,
            "is_drained": self._is_drained,
        }

    def load_from_other_rank(self, state: dict[str, Any], shares_generators: bool) -> None:
        if state["plan"]["steps"] or state["ahead"]:
            warnings.warn(
                "This state is another rank's, so this rank repeats that one's buffered examples in place of its own. "
                "To resume exactly, save and load a state_dict() on each rank.",
                stacklevel=3,
            )
        if not shares_generators:  # With that rank's, this one might go on drawing the same examples for good.
            state = state | {name: source.without_generators(state[name]) for name in ("bookmark", "between_passes")}
        self.load_state_dict(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plan.load_state_dict(state["plan"])
        self._forms = {kind: Form.from_plain(*form) for kind, form in state["forms"].items()}
        self._ahead = deque((Order(Form.from_plain(*form), *rest), None) for form, *rest in state["ahead"])
        self._factor, self._changes, self._served = state["factor"], list(state["changes"]), state["served"]
        self._pass_number, self._bookmark = state["pass_number"], state["bookmark"]
        self._between_passes, self._is_drained = state["between_passes"], state["is_drained"]
        if self._between_passes:
            source.go_between_passes(self._loader, self._between_passes)
