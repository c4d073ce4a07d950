"""The echoed batches of one pass, or of pass after pass.

Every decision is made in the caller's thread, in an order that timing cannot change. Other threads only read the source
and make the batches that have been decided on. So a seed repeats a run, and a state is whole at any step.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from . import draws, ranks, trees
from .feed import Feed
from .fields import count_examples
from .forks import without_forks
from .inspection import length_of
from .orders import Form, Order, make_batch
from .pacing import Window
from .plan import Plan, Step
from .readahead import device_setter
from .settings import Settings
from .source import Fresh
from .splitter import Splitter
from .stats import Stats

MIXED_BATCHES = 8  # The default buffer holds the echoes of this many source batches.
_STEPS_AHEAD = 2
_SMALL_BATCH_BYTES = 2**20  # Stacking so few takes less time than another thread would take from the step.


class Stream:
    def __init__(
        self, feed: Feed, settings: Settings, stats: Stats, splitter: Splitter, watch: draws.DrawWatch
    ) -> None:
        self.feed, self._settings, self._stats, self._splitter, self._watch = feed, settings, stats, splitter, watch
        self._source_length = None if feed.is_endless or settings.is_auto else length_of(feed.loader)
        self._plan = Plan([settings.seed, feed.pass_number])
        self._forms: dict[str, Form] = {}
        self._factor = stats.factor
        self._changes: list[tuple[int, float]] = []  # Factors to come, each with the step that it starts at.
        self._served = 0
        self._ahead: deque[Order] = deque()
        self._made: deque[Future[Any]] = deque()  # For the first of those.
        self._maker: ThreadPoolExecutor | None = None
        self._needs_maker = False  # For the latest step that was planned.
        # From where another rank can run the latest pass again: its first step with the factor then, and each change.
        self._pass_factors = [(0, self._factor)]
        self._fresh_before_pass = stats.fresh_examples
        self.window = Window()

    def next(self, steps_left: int | None, seeds: draws.Seeds, step: int) -> tuple[Any, int] | None:
        """A batch and its number of examples, or None at the end. It prepares no more than `steps_left` batches.

        `seeds` and `step` decide the transform's random draws.
        """
        self.feed.follow_watch()
        if not self._ahead:
            if self._is_plain():
                return self._next_as_it_is()
            if not self.plan_step(may_wait=True):
                return None
        self._start_making()
        order, made = self._ahead.popleft(), self._made.popleft() if self._made else None
        self._served += 1
        if made is None:
            with self._watch.transform.isolated(seeds, step):
                batch = make_batch(order, self._settings)
        room = min(self._settings.prefetch, _STEPS_AHEAD, _STEPS_AHEAD if steps_left is None else steps_left - 1)
        while len(self._ahead) < room and not self._is_plain() and self.plan_step(may_wait=False):
            pass
        self._start_making()
        return batch if made is None else made.result(), order.examples

    def change_factor(self, factor: float) -> None:
        """From a step that no rank can have planned yet."""
        if factor != self._pass_factors[-1][1]:
            self._changes.append(change := (self._served + _STEPS_AHEAD, factor))
            self._pass_factors.append(change)

    def plan_step(self, may_wait: bool) -> bool:
        self._update_factor()
        while not self.feed.is_drained and self._has_room():
            if not may_wait and not self.feed.is_ready:
                return False
            if fresh := self._take():
                self._admit(fresh)
        if not self._plan.steps:
            return False
        step, items = self._plan.draw()
        form = self._forms[step.kind]
        self._ahead.append(Order(form, items, step.examples))
        self._needs_maker = self._settings.transform is not None or form.is_pinned or step.nbytes > _SMALL_BATCH_BYTES
        if step.kind not in self._plan.kinds:
            del self._forms[step.kind]
        return True

    def pause(self) -> None:
        """Ends the threads, and keeps the place in the source."""
        self.feed.pause()
        self._end_maker()

    def close(self) -> None:
        """Also lets go of the source's iterator. The state can still be saved."""
        self.pause()
        self.feed.close()

    def hand_over(self) -> None:
        """Closes, and waits for the last read however long it takes: it would steal a batch from the next pass."""
        self.close()
        self.feed.wait_for_straggler()

    def _update_factor(self) -> None:
        while self._changes and self._changes[0][0] <= self._served + len(self._ahead):
            self._factor = self._changes.pop(0)[1]

    def _is_plain(self) -> bool:
        self._update_factor()
        return self._factor == 1 and self._settings.transform is None and not self._plan.steps

    def _next_as_it_is(self) -> tuple[Any, int] | None:
        while not self.feed.is_drained:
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
        if self.feed.is_between_passes and ranks.are_several():
            return False  # With an empty buffer at its start, a pass can be run again without those before it.
        if self._factor == 1 or plan.nbytes + plan.steps[-1].nbytes * self._factor > settings.buffer_bytes:
            return False
        if settings.buffer is None:
            return settings.level == "example" and len(plan.steps) < MIXED_BATCHES * self._factor
        return plan.examples < settings.buffer

    def _take(self) -> Fresh | None:
        if self.feed.is_between_passes:
            self._pass_factors = [(self._served + len(self._ahead), self._factor), *self._changes]
            self._fresh_before_pass = self._stats.fresh_examples
            if ranks.are_several():
                self._plan = Plan([self._settings.seed, self.feed.pass_number])
        return self.feed.take(self.window)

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

    def _start_making(self) -> None:
        """In the order of the steps, since a transform may have a generator of its own."""
        if not self._watch.allows_thread(self._watch.transform):
            self._end_maker()
            return
        if not self._needs_maker:
            return
        for order in list(self._ahead)[len(self._made) :]:
            self._maker = self._maker or ThreadPoolExecutor(1, "kiln-echo-maker", device_setter())
            self._made.append(self._maker.submit(without_forks()(make_batch), order, self._settings))

    def _end_maker(self) -> None:
        if self._maker:
            self._maker.shutdown()
            self._maker = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "plan": self._plan.state_dict(),
            "forms": {kind: form.plain() for kind, form in self._forms.items()},
            "ahead": [(order.form.plain(), order.items, order.examples) for order in self._ahead],
            "factor": self._factor,
            "changes": list(self._changes),
            "served": self._served,
            "pass_factors": list(self._pass_factors),
            "fresh_before_pass": self._fresh_before_pass,
            **self.feed.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plan.load_state_dict(state["plan"])
        self._forms = {kind: Form.from_plain(*form) for kind, form in state["forms"].items()}
        self._ahead = deque(Order(Form.from_plain(*form), *rest) for form, *rest in state["ahead"])
        self._factor, self._changes, self._served = state["factor"], list(state["changes"]), state["served"]
        self._pass_factors, self._fresh_before_pass = list(state["pass_factors"]), state["fresh_before_pass"]
        self.feed.load_state_dict(state)

    def replace_buffer(self, shares_global: bool, shares_own: bool) -> None:
        """Drops the examples of another rank's state, and runs this rank's pass again up to the same step."""
        step = self._served
        self.feed.rewind(shares_global, shares_own)
        self._plan, self._forms, self._ahead = Plan([self._settings.seed, self.feed.pass_number]), {}, deque()
        (self._served, self._factor), *self._changes = self._pass_factors
        self._stats.fresh_examples = self._fresh_before_pass
        while self._served < step and self._skip_step():
            pass
        self.window = Window()

    def _skip_step(self) -> bool:
        if self._is_plain():
            return self._next_as_it_is() is not None
        if is_planned := self.plan_step(may_wait=True):
            self._ahead.popleft()
            self._served += 1
        return is_planned
