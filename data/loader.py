"""The loader that users hold: epochs, their lengths, and the saved state."""

import contextlib
import dataclasses
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NoReturn

from .frameworks import AccumulationGuard, EpochHandle, rank, warn_if_unsharded
from .pacing import Pace, Window
from .plan import echoed_length
from .settings import Settings
from .source import count_workers, length_of
from .splitter import Splitter
from .stats import Stats
from .stream import Stream

STATE_VERSION = 1


# No subclass of DataLoader: frameworks rebuild those from their dataset, and the echoing would silently be gone.
class EchoLoader:
    """Yields each example of `loader` several times, while the next ones are loaded in the background.

    Args:
        loader: A DataLoader, or any iterable of batches.
        factor: The uses of each example, the first included. It may be fractional, or "auto" to follow the timings.
        level: "example" mixes the copies into new batches; "batch" repeats whole batches.
        transform: Augmentation, applied after the echo so that each copy gets its own.
        transform_per: Whether the transform is called on a "batch" or on each "example".
        buffer: The shuffle buffer's size in examples, copies included.
        prefetch: Source batches to read ahead. With 0 there are no threads.
        seed: With the epoch, it decides the order of the echoes.
        keep_length: An epoch has as many steps as the source, which goes on across epochs. "auto" implies it.
        max_factor: The cap for "auto".
        buffer_bytes: The cap on the shuffle buffer's memory.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        factor: float | Literal["auto"] = 2,
        level: Literal["example", "batch"] = "example",
        transform: Callable[[Any], Any] | None = None,
        transform_per: Literal["batch", "example"] = "batch",
        buffer: int | None = None,
        prefetch: int = 2,
        seed: int = 0,
        *,
        keep_length: bool = False,
        max_factor: float = 8,
        buffer_bytes: int = 2**30,
    ) -> None:
        self._settings = Settings(
            factor, level, transform, transform_per, buffer, prefetch, seed, keep_length, max_factor, buffer_bytes
        )
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise TypeError(f"EchoLoader wraps a DataLoader or another iterable of batches, not {loader!r}.")
        if keep_length and length_of(loader) is None:
            raise ValueError(f"keep_length needs a source with a len(), and this {type(loader).__name__} has none.")
        self.loader = loader
        self.stats = Stats(self._settings.first_factor)
        self._splitter = Splitter(self._settings, self.stats)
        self._pace = Pace(float(max_factor))
        self._guard = AccumulationGuard(loader)
        self._keeps_length = (keep_length or self._settings.is_auto) and length_of(loader) is not None
        self._sets_epochs = self._keeps_length or self._guard.is_needed
        self._stream: Stream | None = None
        self._epoch, self._step = 0, 0  # Of the latest epoch that was begun.
        self._next_epoch = 0
        self._is_restored = False  # The next iterator finishes the epoch of a loaded state.
        self._is_finished = False
        self._iteration: contextlib.ExitStack | None = None  # What the running loop has to undo.

    def __len__(self) -> int:
        if (batches := length_of(self.loader)) is None:
            raise TypeError(f"This EchoLoader has no len(), since its {type(self.loader).__name__} has none.")
        return batches if self._keeps_length else echoed_length(self._settings.first_factor, batches)

    def __bool__(self) -> bool:
        return True  # Python would ask for a len() that may not exist.

    @property
    def sampler(self) -> EpochHandle:
        return EpochHandle(self.set_epoch)

    @property
    def dataset(self) -> NoReturn:
        """Helpers such as Accelerate's `skip_first_batches` would build a loader without echoes from it."""
        raise AttributeError(
            "An EchoLoader does not hand out its dataset; that is at .loader.dataset. "
            "To resume, use state_dict() and load_state_dict() instead of skipping batches."
        )

    def set_epoch(self, epoch: int) -> None:
        """For the next iteration. The source and its samplers are told too. Without it, epochs count up from 0."""
        if operator.index(epoch) < 0:
            raise ValueError(f"An epoch is 0 or more, not {epoch}.")
        self._next_epoch, self._sets_epochs = operator.index(epoch), True

    def __iter__(self) -> Iterator[Any]:
        # A generator does nothing until its first batch is asked for, and Lightning sets the epoch only after `iter`.
        self._end_iteration()
        self._iteration = mine = contextlib.ExitStack()
        stream, length = self._begin_epoch(), length_of(self)
        mine.enter_context(self._guard.epoch())
        mine.callback(self._release, stream)
        with mine:
            if not self._keeps_length:
                stream.skip_to(self._step)  # Only after another rank's state is the stream behind.
            asked = time.perf_counter()
            while not (self._keeps_length and self._step == length):
                if (served := stream.next(length - self._step if length and self._keeps_length else None)) is None:
                    break
                stream.window.seconds += time.perf_counter() - asked
                self._count_step(stream, served[1], length)
                given = time.perf_counter()
                self.stats.waiting_seconds += given - asked
                yield served[0]
                if self._iteration is not mine:
                    raise RuntimeError("This loop cannot go on: its EchoLoader was closed, loaded or iterated again.")
                asked = time.perf_counter()
                stream.window.seconds += asked - given
                self.stats.working_seconds += asked - given
            self._is_finished = True

    def close(self) -> None:
        """Ends the source's workers, which live on between epochs if the length is kept."""
        self._end_iteration()
        if self._stream:
            self._stream.close()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was yielded, with the examples that are still to be echoed."""
        return {
            "version": STATE_VERSION,
            "settings": self._settings.shape_of_plan(),
            "source_length": length_of(self.loader),
            "rank": rank(),
            "epoch": self._epoch,
            "step": self._step,
            "is_finished": self._is_finished,
            "next_epoch": self._next_epoch,
            "sets_epochs": self._sets_epochs,
            "pace": dataclasses.asdict(self._pace),
            "stats": dataclasses.asdict(self.stats),
            "fields": self._splitter.paths,
            "stream": self._stream and self._stream.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration yields the rest of the saved epoch, unless `set_epoch` names another."""
        self._check(state)
        self._end_iteration()
        if self._stream:
            self._stream.hand_over()
        self._epoch, self._step, self._is_finished = state["epoch"], state["step"], state["is_finished"]
        self._is_restored = state["stream"] is not None and not self._is_finished
        self._next_epoch = self._epoch if self._is_restored else state["next_epoch"]
        self._sets_epochs = self._sets_epochs or state["sets_epochs"]
        self._pace, self.stats = Pace(**{**state["pace"], "cap": self._pace.cap}), Stats(**state["stats"])
        self._splitter = Splitter(self._settings, self.stats, state["fields"])
        self._stream = state["stream"] and self._new_stream()
        if self._stream:
            self._restore(self._stream, state)

    def _restore(self, stream: Stream, state: dict[str, Any]) -> None:
        """Lightning and Accelerate give all ranks the first one's state.

        Where it can, another rank leaves its stream new, and runs its own epoch again up to the saved step. A prepared
        loader cannot: its ranks have to start each pass together, and they cut their shards from one shared order.
        """
        if state["rank"] == rank() or None in (state["rank"], rank()):
            stream.load_state_dict(state["stream"])
        elif self._keeps_length or self._settings.is_auto or self._guard.is_needed:
            stream.load_from_other_rank(state["stream"], shares_generators=self._guard.is_needed)

    def _check(self, state: dict[str, Any]) -> None:
        if not isinstance(state, Mapping) or not {"version", "stream"} <= state.keys():
            raise ValueError("This is not the state_dict() of an EchoLoader.")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"This state has version {state['version']}, from a newer torchkiln; this one reads {STATE_VERSION}."
            )
        own = {**self._settings.shape_of_plan(), "len(loader)": length_of(self.loader)}
        for name, saved in {**state["settings"], "len(loader)": state["source_length"]}.items():
            if own[name] != saved:
                raise ValueError(f"The state was saved with {name}={saved!r}, and this loader has {own[name]!r}.")

    def _begin_epoch(self) -> Stream:
        warn_if_unsharded(self.loader)
        goes_on = self._is_restored and self._next_epoch == self._epoch
        is_continued = goes_on or (self._keeps_length and self._step == len(self))
        if not goes_on:
            self._epoch, self._step = self._next_epoch, 0
        self._next_epoch, self._is_restored, self._is_finished = self._epoch + 1, False, False
        if self._stream is None or not is_continued:
            if self._stream:
                self._stream.hand_over()
            self._stream = self._new_stream()
        return self._stream

    def _new_stream(self) -> Stream:
        return Stream(
            self.loader, self._settings, self.stats, self._splitter, self._epoch, self._keeps_length, self._sets_epochs
        )

    def _count_step(self, stream: Stream, examples: int, length: int | None) -> None:
        self._step += 1
        self.stats.yielded_examples += examples
        self._guard.end_of_dataloader = self._step == length
        if self._step == length and not self._keeps_length:
            stream.plan_step(may_wait=True)  # Lightning never asks again, and the state must know that the pass ended.
        stream.window.steps += 1
        if self._settings.is_auto and stream.window.steps >= self._pace.window_steps:
            self.stats.factor = self._pace.decide(stream.window, count_workers(self.loader))
            stream.change_factor(self.stats.factor)
            stream.window = Window()

    def _release(self, stream: Stream) -> None:
        if self._keeps_length and self._step == len(self):
            stream.pause()
        else:
            stream.close()

    def _end_iteration(self) -> None:
        if self._iteration:
            self._iteration.close()
            self._iteration = None
