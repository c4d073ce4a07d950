"""Looks for instances that would be better off elsewhere."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping

from ...transport.messages import Report
from .capacity import Need, Slot
from .placer import Crowding, Placer, Query
from .plan import Plan

log = logging.getLogger("torchkiln.serve")

# Other programs' share of a server's cores. It lies far above what counts as quiet, or instances would go to and fro.
_BUSY = 0.5


class Mover:
    """Good for one round, in which each model and each server gives up at most one instance."""

    def __init__(self, servers: Mapping[str, Report], placer: Placer, relieved: set[str]) -> None:
        self._servers, self._placer, self._relieved = servers, placer, relieved

    def consider(self, plan: Plan, needs: Mapping[str, Need]) -> None:
        on_server = Counter(slot.server for slot in plan.slots.elements())
        on_machine = Counter(self._servers[server].machine for server in on_server.elements())

        def company(slot: Slot) -> Crowding:
            return on_machine[self._servers[slot.server].machine] - 1, on_server[slot.server] - 1

        slots = sorted((slot for slot in plan.slots if slot.server not in self._relieved), key=company, reverse=True)
        for slot in slots:
            report, (machine, server) = self._servers[slot.server], company(slot)
            if self._placer.is_overfull(slot) and self._move(plan, slot, Query(needs), "it is short of memory"):
                return
            if report.foreign_load > _BUSY:
                quiet = Query(needs, allows=_apart_from(report), crowding_below=(machine, server + 1), wants_quiet=True)
                if self._move(plan, slot, quiet, "other programs keep its cores busy"):
                    return
        if slots and company(slots[0]) > (0, 0):
            self._move(plan, slots[0], Query(needs, crowding_below=company(slots[0])), "the instances can spread out")

    def _move(self, plan: Plan, source: Slot, query: Query, reason: str) -> bool:
        def allows(slot: Slot, report: Report) -> bool:
            return slot != source and plan.allows(slot, report) and (not query.allows or query.allows(slot, report))

        others = (plan.slots - Counter([source])).elements()
        if not (found := self._placer.place(query._replace(held=others, allows=allows), 1)):
            return False
        log.info("%s %s moves from %s to %s: %s.", *plan.deployment.key, source.server, found[0].server, reason)
        plan.slots.update(found)
        plan.moving[source] += 1
        self._relieved.add(source.server)
        return True


def _apart_from(source: Report) -> Callable[[Slot, Report], bool]:
    """On the same machine, the router would count as another program, and push the instances around."""
    return lambda slot, report: report.machine != source.machine
