"""Finds room for instances: on hardware that suits them, spread over machines, on the emptiest servers first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..network.messages import Report

Crowding = tuple[int, int]  # A model's instances on a machine, and on a server.


class Spot(NamedTuple):
    server: str
    gpu: int | None


class Need(NamedTuple):
    cores: float
    memory: int
    gpu_memory: int = 0

    def fits(self, room: "Need") -> bool:
        return self.cores <= room.cores + 1e-9 and self.memory <= room.memory and self.gpu_memory <= room.gpu_memory


class Wish(NamedTuple):
    needs: Mapping[str, Need]  # By the kinds of hardware that suit.
    held: Iterable[Spot] = ()  # The model's other instances.
    allows: Callable[[Spot], bool] | None = None
    crowding_below: Crowding | None = None


@dataclass(slots=True)
class _Room:
    """What is left on a server."""

    report: Report
    cores: float
    memory: int
    gpu_memory: dict[int | None, int]

    def at(self, gpu: int | None) -> Need:
        return Need(self.cores, self.memory, self.gpu_memory[gpu])

    def fullness(self, gpu: int | None) -> float:
        """Of whatever is scarcest."""
        report = self.report
        free = min(self.cores / report.cores - report.foreign_load, self.memory / max(report.memory, 1))
        if gpu is None:
            return 1 - free
        return 1 - min(free, self.gpu_memory[gpu] / max(report.device(gpu).memory, 1))


class Placer:
    """The spots of each kind lie in a heap, and a model takes out only as many as it must look at."""

    def __init__(self, servers: Mapping[str, Report], is_open: Callable[[Spot], bool]) -> None:
        self._rooms = {
            name: _Room(each, each.cores, each.memory, {device.gpu: device.memory for device in each.devices})
            for name, each in servers.items()
        }
        # An entry's fullness may be out of date, but is never too high.
        self._heaps: defaultdict[str, list[tuple[float, int, Spot]]] = defaultdict(list)
        devices = ((name, device) for name, each in servers.items() for device in each.devices)
        for order, (name, device) in enumerate(devices):
            if is_open(spot := Spot(name, device.gpu)):
                self._heaps[device.kind].append((0, order, spot))
        self._too_large: defaultdict[str, list[Need]] = defaultdict(list)  # Spares a full cluster many searches.
        self._most_free: dict[str, Need] = {}

    def reserve(self, spot: Spot, need: Need) -> None:
        room = self._rooms[spot.server]
        room.cores -= need.cores
        room.memory -= need.memory
        room.gpu_memory[spot.gpu] -= need.gpu_memory

    def is_overfull(self, spot: Spot) -> bool:
        room = self._rooms[spot.server].at(spot.gpu)
        return room.memory < 0 or room.gpu_memory < 0

    def place(self, wish: Wish, count: int) -> list[Spot]:
        """Reserves up to `count` spots."""
        on_server = Counter(spot.server for spot in wish.held)
        on_machine = Counter(self._rooms[server].report.machine for server in on_server.elements())
        kinds = [kind for kind, need in wish.needs.items() if not any(big.fits(need) for big in self._too_large[kind])]
        taken: list[tuple[str, int, Spot]] = []
        candidates: list[tuple[Crowding, float, int, Spot, str]] = []
        placed: list[Spot] = []

        def rank(spot: Spot) -> tuple[Crowding, float]:
            room = self._rooms[spot.server]
            return (on_machine[room.report.machine], on_server[spot.server]), room.fullness(spot.gpu)

        while len(placed) < count:
            kind = min(
                (each for each in kinds if self._refresh(each)), key=lambda each: self._heaps[each][0], default=""
            )
            if kind and (not candidates or candidates[0][:2] > ((0, 0), self._heaps[kind][0][0])):
                _, order, spot = heapq.heappop(self._heaps[kind])
                taken.append((kind, order, spot))
                if not wish.allows or wish.allows(spot):
                    heapq.heappush(candidates, (*rank(spot), order, spot, kind))
                continue
            if not candidates:
                self._note_what_is_too_large(wish, kinds, taken)
                break
            crowding, fullness, order, spot, kind = heapq.heappop(candidates)
            if not wish.needs[kind].fits(self._rooms[spot.server].at(spot.gpu)):
                continue
            if (crowding, fullness) == rank(spot):
                if wish.crowding_below and crowding >= wish.crowding_below:
                    break
                self.reserve(spot, wish.needs[kind])
                placed.append(spot)
                on_server[spot.server] += 1
                on_machine[self._rooms[spot.server].report.machine] += 1
            heapq.heappush(candidates, (*rank(spot), order, spot, kind))
        for kind, order, spot in taken:
            heapq.heappush(self._heaps[kind], (self._rooms[spot.server].fullness(spot.gpu), order, spot))
        return placed

    def why_not(self, needs: Mapping[str, Need]) -> str:
        """Ask only once all placing is done."""
        return "; ".join(f"on {kind}, {self._shortage(kind, need)}" for kind, need in needs.items())

    def _refresh(self, kind: str) -> bool:
        """Brings the top of a heap up to date. False if it is empty."""
        heap = self._heaps[kind]
        while heap:
            fullness, order, spot = heap[0]
            if (now := self._rooms[spot.server].fullness(spot.gpu)) <= fullness:
                return True
            heapq.heapreplace(heap, (now, order, spot))
        return False

    def _note_what_is_too_large(self, wish: Wish, kinds: list[str], searched: list[tuple[str, int, Spot]]) -> None:
        roomy = {kind for kind, _, spot in searched if wish.needs[kind].fits(self._rooms[spot.server].at(spot.gpu))}
        for kind in set(kinds) - roomy:
            need = wish.needs[kind]
            self._too_large[kind] = [need, *(big for big in self._too_large[kind] if not need.fits(big))]

    def _shortage(self, kind: str, need: Need) -> str:
        if not self._heaps[kind]:
            return "every device is drained or has failed its check"
        if kind not in self._most_free:
            rooms = [self._rooms[spot.server].at(spot.gpu) for *_, spot in self._heaps[kind]]
            self._most_free[kind] = Need(*(max(0, *column) for column in zip(*rooms)))
        free = self._most_free[kind]
        for what, needed, most in (
            ("memory", need.memory, free.memory),
            ("GPU memory", need.gpu_memory, free.gpu_memory),
        ):
            if needed > most:
                return f"it needs {needed >> 20:,} MiB of {what}, and no server has more than {most >> 20:,} free"
        if need.cores > free.cores + 1e-9:
            return f"it needs {need.cores:.3g} cores, and no server has more than {free.cores:.3g} free"
        return f"no server that it may use has both {need.cores:.3g} cores and {need.memory >> 20:,} MiB free"
