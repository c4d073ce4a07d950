"""One pass over the user's loader, and the bookmark from which it can go on in another process."""

import copy
import itertools
import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import BatchSampler

from . import randomness
from .readahead import ReadAhead
from .rebatching import Split


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # A DataLoader has `__len__` even if its dataset has none.
        return None


def is_stateful(loader: Any) -> bool:
    # Accelerate's loaders have the methods whether or not they work.
    has_methods = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return has_methods and getattr(loader, "use_stateful_dataloader", True)


def count_workers(loader: Any) -> int:
    return getattr(loader, "num_workers", 0)


def _stated_batch_size(loader: Any) -> int | None:
    """A loader that was given a batch sampler, as Accelerate's are, states none itself."""
    sampler = getattr(loader, "batch_sampler", None)
    return getattr(sampler if isinstance(sampler, BatchSampler) else loader, "batch_size", None)


def _drop_iterator(loader: Any) -> None:
    getattr(loader, "base_dataloader", loader)._iterator = None


@dataclass
class Fresh:
    batch: Any
    batch_size: int | None  # As the loader states it.
    seconds: float  # That reading it took.
    loader_state: Any  # Just after it, if the loader has one.
    splits: dict[tuple[str, ...] | None, Split | None] = field(default_factory=dict)  # By the paths that were known.


class Pass:
    """`prepare` is called on each batch in the thread that reads it."""

    def __init__(
        self, loader: Iterable[Any], prefetch: int, prepare: Callable[[Fresh], object], bookmark: dict[str, Any] | None
    ) -> None:
        self.bookmark = dict(bookmark or _start_of_pass(loader))
        self._loader, self._has_ended = loader, False
        self._batches = _read(loader, prepare, bookmark)
        # Samplers and workers draw their seeds now. In the background, they would race with the model's draws.
        self._first = list(itertools.islice(self._batches, 1))
        self._reader = ReadAhead(self._batches, prefetch)
        self._reader.start()

    @property
    def is_ready(self) -> bool:
        return bool(self._first or self._reader)

    def take(self) -> Fresh | None:
        """None at the end."""
        try:
            fresh = self._first.pop() if self._first else self._reader.take()
        except StopIteration:
            self._has_ended = True
            return None
        self.bookmark.update(taken=self.bookmark["taken"] + 1, loader_state=fresh.loader_state)
        return fresh

    def resume(self) -> None:
        self._reader.start()

    def pause(self) -> None:
        self._reader.stop()

    def close(self) -> threading.Thread | None:
        """Returns the reader's thread, if a slow read keeps it alive."""
        straggler = self._reader.stop()
        if not self._batches.gi_running:  # type: ignore[attr-defined]
            self._batches.close()  # A DataLoader's workers end with its iterator.
        # A StatefulDataLoader keeps its iterator too.
        keeps_workers = is_stateful(self._loader) and count_workers(self._loader)
        if keeps_workers and not self._has_ended and not getattr(self._loader, "persistent_workers", True):
            _drop_iterator(self._loader)
        return straggler


def _start_of_pass(loader: Any) -> dict[str, Any]:
    return {
        "taken": 0,
        "loader_state": None,
        "global_generators": randomness.global_states(),
        "own_generators": randomness.own_states(loader),
        "had_workers": getattr(loader, "_iterator", None) is not None,
    }


def _read(loader: Any, prepare: Callable[[Fresh], object], bookmark: dict[str, Any] | None) -> Generator[Fresh]:
    batches = iter(loader) if bookmark is None else _go_back(loader, bookmark)
    batch_size, has_state = _stated_batch_size(loader), is_stateful(loader)
    started = time.perf_counter()
    for batch in batches:
        state = copy.deepcopy(loader.state_dict()) if has_state else None
        fresh = Fresh(batch, batch_size, time.perf_counter() - started, state)
        prepare(fresh)
        yield fresh
        started = time.perf_counter()


def _go_back(loader: Any, bookmark: dict[str, Any]) -> Any:
    """The loader's iterator, as it was at the bookmark. The global generators are left as they are."""
    now = randomness.global_states()
    try:
        if bookmark["loader_state"] is not None:
            loader.load_state_dict(copy.deepcopy(bookmark["loader_state"]))
            return iter(loader)
        if getattr(loader, "persistent_workers", False):  # Starting them takes a draw that later passes do not.
            _drop_iterator(loader)
            if bookmark["had_workers"]:
                iter(getattr(loader, "base_dataloader", loader))
        randomness.set_global_states(bookmark["global_generators"])
        randomness.set_own_states(loader, bookmark["own_generators"])
        batches = iter(loader)
        if (found := sum(1 for _ in itertools.islice(batches, bookmark["taken"]))) < bookmark["taken"]:
            raise ValueError(f"The state was saved after {bookmark['taken']} batches, but the source has only {found}.")
        return batches
    finally:
        randomness.set_global_states(now)


def position_between_passes(loader: Any) -> dict[str, Any]:
    state = copy.deepcopy(loader.state_dict()) if is_stateful(loader) else None
    return {"loader_state": state, "own_generators": randomness.own_states(loader)}


def go_between_passes(loader: Any, position: dict[str, Any]) -> None:
    randomness.set_own_states(loader, position["own_generators"])
    if position["loader_state"] is not None:
        loader.load_state_dict(copy.deepcopy(position["loader_state"]))


def without_generators(place: dict[str, Any] | None) -> dict[str, Any] | None:
    """A bookmark or a position that leaves the generators as they are now."""
    return place and {**place, "own_generators": {}, "global_generators": randomness.global_states()}


def announce_epoch(loader: Any, epoch: int) -> None:
    for each in randomness.helpers(loader):
        if hasattr(each, "set_epoch"):
            each.set_epoch(epoch)
