"""Finds room for instances: on hardware that suits them, spread over machines, on the emptiest servers first."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ...transport.messages import Report
from .capacity import Capacity, Need, Slot, SlotHeap

Crowding = tuple[int, ...]  # A model's instances on a machine, on a server and on a device.
_QUIET = 0.2  # Other programs' share of a server's cores.


class Query(NamedTuple):
    needs: Mapping[str, Need]  # By the kinds of hardware that suit.
    held: Iterable[Slot] = ()  # The model's other instances.
    allows: Callable[[Slot, Report], bool] | None = None
    crowding_below: Crowding | None = None
    wants_quiet: bool = False


class Placer:
    def __init__(self, servers: Mapping[str, Report], is_open: Callable[[Slot], bool]) -> None:
        self._capacities = {name: Capacity.empty(each) for name, each in servers.items()}
        self._slots: defaultdict[str, list[Slot]] = defaultdict(list)
        self._heaps: defaultdict[tuple[str, bool], SlotHeap] = defaultdict(lambda: SlotHeap(self._capacities))
        devices = ((name, device) for name, each in servers.items() for device in each.devices)
        for order, (name, device) in enumerate(devices):
            if is_open(slot := Slot(name, device.gpu)):
                self._slots[device.kind].append(slot)
                self._heaps[device.kind, servers[name].foreign_load < _QUIET].add(order, slot)
        self._max_free: dict[str, Need] = {}

    def reserve(self, slot: Slot, need: Need) -> None:
        room = self._capacities[slot.server]
        room.cores -= need.cores
        room.memory -= need.memory
        room.gpu_memory[slot.gpu] -= need.gpu_memory

    def is_overfull(self, slot: Slot) -> bool:
        room = self._capacities[slot.server].at(slot.gpu)
        return room.memory < 0 or room.gpu_memory < 0

    def place(self, query: Query, count: int) -> list[Slot]:
        """Reserves up to `count` slots. It takes only as many off the heaps as it must look at."""
        on_device = Counter(query.held)
        on_server = Counter(slot.server for slot in on_device.elements())
        on_machine = Counter(self._capacities[server].report.machine for server in on_server.elements())
        heaps = self._heaps_for(query)
        taken: list[tuple[SlotHeap, int, Slot]] = []
        candidates: list[tuple[Crowding, float, int, Slot, Need]] = []
        placed: list[Slot] = []

        def rank(slot: Slot) -> tuple[Crowding, float]:
            room = self._capacities[slot.server]
            return (on_machine[room.report.machine], on_server[slot.server], on_device[slot]), room.fullness(slot.gpu)

        while len(placed) < count:
            offers = ((offer, heap) for heap, need in heaps.items() if (offer := heap.emptiest(need)))
            best = min(offers, default=None)
            if best and (not candidates or candidates[0][:2] > ((0, 0, 0), best[0][0])):
                (_, order, slot), heap = best
                heap.take_emptiest()
                taken.append((heap, order, slot))
                if not query.allows or query.allows(slot, self._capacities[slot.server].report):
                    heapq.heappush(candidates, (*rank(slot), order, slot, heaps[heap]))
                continue
            if not candidates:
                break
            crowding, fullness, order, slot, need = heapq.heappop(candidates)
            if need.shortage(self._capacities[slot.server].at(slot.gpu)) is not None:
                continue
            if (crowding, fullness) == rank(slot):
                if query.crowding_below and crowding >= query.crowding_below:
                    break
                self.reserve(slot, need)
                placed.append(slot)
                on_device[slot] += 1
                on_server[slot.server] += 1
                on_machine[self._capacities[slot.server].report.machine] += 1
            heapq.heappush(candidates, (*rank(slot), order, slot, need))
        for heap, order, slot in taken:
            heap.add(order, slot)
        return placed

    def why_not(self, needs: Mapping[str, Need]) -> str:
        """Ask only once all placing is done."""
        return "; ".join(f"on {kind}, {self._shortage(kind, need)}" for kind, need in needs.items())

    def _heaps_for(self, query: Query) -> dict[SlotHeap, Need]:
        keys = [(kind, is_quiet) for kind in query.needs for is_quiet in {True, query.wants_quiet}]
        heaps = {self._heaps[key]: query.needs[key[0]] for key in keys if key in self._heaps}
        for heap, need in heaps.items():
            heap.reconsider(need)
        return heaps

    def _shortage(self, kind: str, need: Need) -> str:
        if not self._slots[kind]:
            return "every device is drained or has failed its check"
        if kind not in self._max_free:
            capacities = [self._capacities[slot.server].at(slot.gpu) for slot in self._slots[kind]]
            self._max_free[kind] = Need(*(max(0, *column) for column in zip(*capacities)))
        free = self._max_free[kind]
        if (field := need.shortage(free)) is None:
            return f"it needs {need.cores:.3g} cores and {need.memory >> 20:,} MiB on one server that it may use"
        if Need._fields[field] == "cores":
            return f"it needs {need.cores:.3g} cores, and no server has more than {free.cores:.3g} free"
        needed, most, what = int(need[field]) >> 20, int(free[field]) >> 20, ("GPU memory", "memory")[field]
        return f"it needs {needed:,} MiB of {what}, and no server has more than {most:,} free"
