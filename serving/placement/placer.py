"""Finds room for instances: on hardware that suits them, spread over machines, on the emptiest servers first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ..network.messages import Report
from .rooms import Need, Room, Shelf, Spot

Crowding = tuple[int, int]  # A model's instances on a machine, and on a server.
_QUIET = 0.2  # Other programs' share of a server's cores.


class Wish(NamedTuple):
    needs: Mapping[str, Need]  # By the kinds of hardware that suit.
    held: Iterable[Spot] = ()  # The model's other instances.
    allows: Callable[[Spot, Report], bool] | None = None
    crowding_below: Crowding | None = None
    wants_quiet: bool = False


class Placer:
    def __init__(self, servers: Mapping[str, Report], is_open: Callable[[Spot], bool]) -> None:
        self._rooms = {name: Room.empty(each) for name, each in servers.items()}
        self._spots: defaultdict[str, list[Spot]] = defaultdict(list)
        self._shelves: defaultdict[tuple[str, bool], Shelf] = defaultdict(lambda: Shelf(self._rooms))
        devices = ((name, device) for name, each in servers.items() for device in each.devices)
        for order, (name, device) in enumerate(devices):
            if is_open(spot := Spot(name, device.gpu)):
                self._spots[device.kind].append(spot)
                self._shelves[device.kind, servers[name].foreign_load < _QUIET].add(order, spot)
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
        """Reserves up to `count` spots. It takes only as many off the shelves as it must look at."""
        on_server = Counter(spot.server for spot in wish.held)
        on_machine = Counter(self._rooms[server].report.machine for server in on_server.elements())
        shelves = self._shelves_for(wish)
        taken: list[tuple[Shelf, int, Spot]] = []
        candidates: list[tuple[Crowding, float, int, Spot, Need]] = []
        placed: list[Spot] = []

        def rank(spot: Spot) -> tuple[Crowding, float]:
            room = self._rooms[spot.server]
            return (on_machine[room.report.machine], on_server[spot.server]), room.fullness(spot.gpu)

        while len(placed) < count:
            offers = ((offer, shelf) for shelf, need in shelves.items() if (offer := shelf.emptiest(need)))
            best = min(offers, default=None)
            if best and (not candidates or candidates[0][:2] > ((0, 0), best[0][0])):
                (_, order, spot), shelf = best
                shelf.take_emptiest()
                taken.append((shelf, order, spot))
                if not wish.allows or wish.allows(spot, self._rooms[spot.server].report):
                    heapq.heappush(candidates, (*rank(spot), order, spot, shelves[shelf]))
                continue
            if not candidates:
                break
            crowding, fullness, order, spot, need = heapq.heappop(candidates)
            if need.shortage(self._rooms[spot.server].at(spot.gpu)) is not None:
                continue
            if (crowding, fullness) == rank(spot):
                if wish.crowding_below and crowding >= wish.crowding_below:
                    break
                self.reserve(spot, need)
                placed.append(spot)
                on_server[spot.server] += 1
                on_machine[self._rooms[spot.server].report.machine] += 1
            heapq.heappush(candidates, (*rank(spot), order, spot, need))
        for shelf, order, spot in taken:
            shelf.add(order, spot)
        return placed

    def why_not(self, needs: Mapping[str, Need]) -> str:
        """Ask only once all placing is done."""
        return "; ".join(f"on {kind}, {self._shortage(kind, need)}" for kind, need in needs.items())

    def _shelves_for(self, wish: Wish) -> dict[Shelf, Need]:
        keys = [(kind, is_quiet) for kind in wish.needs for is_quiet in {True, wish.wants_quiet}]
        shelves = {self._shelves[key]: wish.needs[key[0]] for key in keys if key in self._shelves}
        for shelf, need in shelves.items():
            shelf.reconsider(need)
        return shelves

    def _shortage(self, kind: str, need: Need) -> str:
        if not self._spots[kind]:
            return "every device is drained or has failed its check"
        if kind not in self._most_free:
            rooms = [self._rooms[spot.server].at(spot.gpu) for spot in self._spots[kind]]
            self._most_free[kind] = Need(*(max(0, *column) for column in zip(*rooms)))
        free = self._most_free[kind]
        if (field := need.shortage(free)) is None:
            return f"it needs {need.cores:.3g} cores and {need.memory >> 20:,} MiB on one server that it may use"
        if Need._fields[field] == "cores":
            return f"it needs {need.cores:.3g} cores, and no server has more than {free.cores:.3g} free"
        needed, most, what = int(need[field]) >> 20, int(free[field]) >> 20, ("GPU memory", "memory")[field]
        return f"it needs {needed:,} MiB of {what}, and no server has more than {most:,} free"
