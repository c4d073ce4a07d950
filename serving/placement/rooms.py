"""What is left on each server, kept so that the emptiest place that fits is found without a look at the others."""

import heapq
from dataclasses import dataclass
from typing import NamedTuple

from ..network.messages import Report

_ROUNDING = 1e-9  # Cores are fractions.


class Spot(NamedTuple):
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
class Room:
    report: Report
    cores: float
    memory: int
    gpu_memory: dict[int | None, int]

    @classmethod
    def empty(cls, report: Report) -> "Room":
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


class Shelf:
    """Spots of one kind. Rooms only shrink, so a key that is out of date always errs on the hopeful side."""

    def __init__(self, rooms: dict[str, Room]) -> None:
        self._rooms = rooms
        self._by_fullness: list[tuple[float, int, Spot]] = []
        # Too small for some need, by the field that fell short. Without this a full cluster takes quadratic time.
        self._set_aside: list[list[tuple[float, int, Spot]]] = [[] for _ in Need._fields]

    def add(self, order: int, spot: Spot) -> None:
        heapq.heappush(self._by_fullness, (self._rooms[spot.server].fullness(spot.gpu), order, spot))

    def reconsider(self, need: Need) -> None:
        for amount, heap in zip(need, self._set_aside):
            while heap and amount <= -heap[0][0] + _ROUNDING:
                self.add(*heapq.heappop(heap)[1:])

    def emptiest(self, need: Need) -> tuple[float, int, Spot] | None:
        """Of those that fit. `reconsider` comes first."""
        heap = self._by_fullness
        while heap:
            fullness, order, spot = heap[0]
            room = self._rooms[spot.server]
            if (field := need.shortage(left := room.at(spot.gpu))) is not None:
                heapq.heappush(self._set_aside[field], (-left[field], *heapq.heappop(heap)[1:]))
            elif (now := room.fullness(spot.gpu)) > fullness:
                heapq.heapreplace(heap, (now, order, spot))
            else:
                return heap[0]
        return None

    def take_emptiest(self) -> None:
        heapq.heappop(self._by_fullness)
