"""Calls the user's callbacks in the process that called `optimize`, wherever the trials run."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

from .records import ENDED
from .storage.store import StoreUnreachable
from .study import POLL_SECONDS, Study
from .trial import Trial

Callback = Callable[[Study, Trial], object]


class Callbacks:
    """Each trial that ends from now on is told once."""

    def __init__(self, study: Study, callbacks: Sequence[Callback]) -> None:
        self._study, self._callbacks, self._seen = study, callbacks, len(study.mirror.records)
        self._open = [each.number for each in study.mirror.records if each.state not in ENDED]

    def catch_up(self) -> None:
        if not self._callbacks:
            return
        records = self._study.mirror.refresh()
        numbers, self._seen = [*self._open, *range(self._seen, len(records))], len(records)
        self._open = [number for number in numbers if records[number].state not in ENDED]
        for number in (number for number in numbers if records[number].state in ENDED):
            for callback in self._callbacks:
                callback(self._study, Trial(self._study, number))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """From a thread, while workers run elsewhere. An error stops the study, and is raised once they have ended."""
        done, errors = threading.Event(), list[BaseException]()

        def watch() -> None:
            try:
                while self._callbacks and not done.wait(POLL_SECONDS):
                    with contextlib.suppress(StoreUnreachable):  # The workers report it.
                        self.catch_up()
            except BaseException as error:
                errors.append(error)
                self._study.stop()

        (watcher := threading.Thread(target=watch, name="kiln-callbacks", daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            watcher.join()
        if errors:
            raise errors[0]
