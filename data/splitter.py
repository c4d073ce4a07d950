"""Splits the batches of one source, and remembers where their fields lie."""

import warnings

from .rebatching import Split, split
from .settings import Settings
from .source import Fresh
from .stats import Stats


class Splitter:
    def __init__(self, settings: Settings, stats: Stats, paths: tuple[str, ...] | None = None) -> None:
        self._settings, self._stats = settings, stats
        # Of the first batch's fields, since later ones may be short. Empty if it could be read in two ways.
        self.paths = paths

    def is_needed(self, factor: float) -> bool:
        return self._settings.mixes(factor) or self._settings.transforms_examples

    def prepare(self, fresh: Fresh) -> None:
        """In the reader's thread, if the pieces are likely to be needed."""
        if self.is_needed(self._stats.factor):
            self._split(fresh)

    def take(self, fresh: Fresh) -> Split | None:
        """In the loop's thread, so that what is known does not depend on timing."""
        pieces = self._split(fresh)
        if pieces is None and self._settings.transforms_examples:
            raise ValueError(
                "transform_per='example' cannot tell the examples of this batch apart: it has a list that may hold "
                "either examples or fields. Use another batch size, or pass transform_per='batch'."
            )
        if self.paths is None:
            self.paths = pieces.paths if pieces else ()
            if pieces is None:
                warnings.warn(
                    "EchoLoader cannot tell whether a list in the first batch holds examples or fields, so it echoes "
                    "this source's batches whole. Another batch size, or a dictionary of fields, would settle it.",
                    stacklevel=2,
                )
        return pieces

    def _split(self, fresh: Fresh) -> Split | None:
        if (paths := self.paths) not in fresh.splits:
            fresh.splits[paths] = None if paths == () else split(fresh.batch, fresh.batch_size, paths or ())
        return fresh.splits[paths]
