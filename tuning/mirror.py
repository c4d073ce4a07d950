"""A process's copy of a study. Each refresh fetches only what has changed."""

import threading
from collections import Counter
from dataclasses import fields, replace
from typing import Any

from .parameters import frozen
from .records import State, StudySpec, TrialRecord, Value
from .space import Params
from .storage.store import Store, TrialRow, check_identity

_RECORDED = [field.name for field in fields(TrialRecord) if field.name not in ("params", "curve")]


def thawed(stored: dict[str, Any]) -> Params:
    return {name: frozen(value) for name, value in stored.items()}


class Mirror:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.records: list[TrialRecord] = []  # By number.
        self.rows: dict[int, TrialRow] = {}  # With what only storage has a use for.
        self.counts, self.steps = Counter[State](), 0  # Kept as sums, so that no trial costs more than the last.
        self._running: set[int] = set()
        self.uid = ""
        self._revision = -1
        self.stored_spec: dict[str, Any] = {}
        self._turn = threading.Lock()
        self.refresh()

    def refresh(self) -> list[TrialRecord]:
        with self._turn:
            changes = self.store.changes(self.name, self._revision)
            check_identity(self.name, changes.uid, self.uid or None)
            self.uid, self._now = changes.uid, changes.now or 0
            if changes.spec != self.stored_spec:
                self.stored_spec, self.spec = changes.spec, StudySpec.from_json(changes.spec)
            self.queued, self.is_wanted = list(map(thawed, changes.queued)), changes.is_wanted
            self.stops = changes.stops
            for row in sorted(changes.trials, key=lambda row: row.number):
                curve = self.records[row.number].curve if row.number < len(self.records) else {}
                record = TrialRecord(
                    **{key: vars(row)[key] for key in _RECORDED}, params=thawed(row.params), curve=curve
                )
                self.rows[row.number] = row
                for before in self.records[row.number : row.number + 1]:
                    self._count(before, -1)
                self._count(record, 1)
                self.records[row.number : row.number + 1] = [record]
            points: dict[int, dict[int, Value]] = {}
            for point in changes.measurements:
                points.setdefault(point.number, {})[point.step] = point.value
            for number, added in points.items():
                curve = dict(sorted({**self.records[number].curve, **added}.items()))
                self.records[number] = replace(self.records[number], curve=curve)
            self._revision = changes.revision
            return list(self.records)

    def silent(self) -> set[int]:
        """The running trials whose leases had run out at the last refresh. The next claim marks them lost."""
        return {number for number in list(self._running) if self.rows[number].lease and self.is_unclaimed(number)}

    def is_unclaimed(self, number: int) -> bool:
        row = self.rows[number]
        return row.lease is None or row.touched + row.lease < self._now

    def _count(self, record: TrialRecord, sign: int) -> None:
        self.counts[record.state] += sign
        self.steps += sign * record.steps
        if record.state is State.RUNNING:
            (self._running.add if sign > 0 else self._running.discard)(record.number)
