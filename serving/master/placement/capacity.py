"""What is left on each server, kept so that the emptiest place that fits is found without a look at the others."""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

from ...transport.messages import Report

_ROUNDING = 1e-9  # Cores are fractions.


class Slot(NamedTuple):
    server: str
    gpu: int | None


class Need(NamedTuple):
    """Needs sort by what is hardest to find."""

    gpu_memory: int
    memory: int
    cores: float

    def shortage(self, room: "Need") -> int | None:
        """The first field of which `room` has too little."""
        return next((field for field in range(3) if self[field] > room[field] + _ROUNDING), None)


@dataclass(slots=True)
class Capacity:
    report: Report
    cores: float
    memory: int
    gpu_memory: dict[int | None, int]

    @classmethod
    def empty(cls, report: Report) -> "Capacity":
        return cls(report, report.cores, report.memory, {device.gpu: device.memory for device in report.devices})

    def at(self, gpu: int | None) -> Need:
        return Need(self.gpu_memory[gpu], self.memory, self.cores)

    def fullness(self, gpu: int | None) -> float:
        """Of whatever is scarcest."""
        report = self.report
        free = min(self.cores / report.cores - report.foreign_load, self.memory / max(report.memory, 1))
        if gpu is None:
            return 1 - free
        return 1 - min(free, self.gpu_memory[gpu] / max(report.device(gpu).memory, 1))


class SlotHeap:
    """Spots of one kind. Rooms only shrink, so a key that is out of date always errs on the hopeful side."""

    def __init__(self, capacities: dict[str, Capacity]) -> None:
        self._capacities = capacities
        self._by_fullness: list[tuple[float, int, Slot]] = []
        # Too small for some need, by the field that fell short. Without this a full cluster takes quadratic time.
        self._set_aside: list[list[tuple[float, int, Slot]]] = [[] for _ in Need._fields]

    def add(self, order: int, slot: Slot) -> None:
        heapq.heappush(self._by_fullness, (self._capacities[slot.server].fullness(slot.gpu), order, slot))

    def reconsider(self, need: Need) -> None:
        for amount, heap in zip(need, self._set_aside):
            while heap and amount <= -heap[0][0] + _ROUNDING:
                self.add(*heapq.heappop(heap)[1:])

    def emptiest(self, need: Need) -> tuple[float, int, Slot] | None:
        """Of those that fit. `reconsider` comes first."""
        heap = self._by_fullness
        while heap:
            fullness, order, slot = heap[0]
            room = self._capacities[slot.server]
            if (field := need.shortage(left := room.at(slot.gpu))) is not None:
                heapq.heappush(self._set_aside[field], (-left[field], *heapq.heappop(heap)[1:]))
            elif (now := room.fullness(slot.gpu)) > fullness:
                heapq.heapreplace(heap, (now, order, slot))
            else:
                return heap[0]
        return None

    def take_emptiest(self) -> None:
        heapq.heappop(self._by_fullness)
