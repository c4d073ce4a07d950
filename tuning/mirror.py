"""A process's copy of a study. Each refresh fetches only what has changed."""

import threading
from dataclasses import replace
from typing import Any

from .parameters import frozen
from .records import StudySpec, TrialRecord, Value
from .space import Params
from .storage.store import Store


def thawed(stored: dict[str, Any]) -> Params:
    return {name: frozen(value) for name, value in stored.items()}


class Mirror:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.records: list[TrialRecord] = []  # By number.
        self._revision = -1
        self._stored_spec: dict[str, Any] = {}
        self._turn = threading.Lock()
        self.refresh()

    def refresh(self) -> list[TrialRecord]:
        with self._turn:
            changes = self.store.changes(self.name, self._revision)
            if changes.spec != self._stored_spec:
                self._stored_spec, self.spec = changes.spec, StudySpec.from_json(changes.spec)
            self.queued, self.is_wanted = list(map(thawed, changes.queued)), changes.is_wanted
            for row in sorted(changes.trials, key=lambda row: row.number):
                curve = self.records[row.number].curve if row.number < len(self.records) else {}
                record = TrialRecord(**{**vars(row), "params": thawed(row.params)}, curve=curve)
                self.records[row.number : row.number + 1] = [record]
            points: dict[int, dict[int, Value]] = {}
            for point in changes.measurements:
                points.setdefault(point.number, {})[point.step] = point.value
            for number, added in points.items():
                curve = dict(sorted({**self.records[number].curve, **added}.items()))
                self.records[number] = replace(self.records[number], curve=curve)
            self._revision = changes.revision
            return list(self.records)
