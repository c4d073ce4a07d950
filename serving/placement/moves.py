"""Looks for instances that would be better off elsewhere."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping

from ..network.messages import Report
from .placer import Crowding, Placer, Wish
from .plan import Plan
from .rooms import Need, Spot

log = logging.getLogger("torchkiln.serve")

# Other programs' share of a server's cores. It lies far above what counts as quiet, or instances would go to and fro.
_BUSY = 0.5


class Mover:
    """Good for one round, in which each model and each server gives up at most one instance."""

    def __init__(self, servers: Mapping[str, Report], placer: Placer, relieved: set[str]) -> None:
        self._servers, self._placer, self._relieved = servers, placer, relieved

    def consider(self, plan: Plan, needs: Mapping[str, Need]) -> None:
        on_server = Counter(spot.server for spot in plan.seats.elements())
        on_machine = Counter(self._servers[server].machine for server in on_server.elements())

        def company(spot: Spot) -> Crowding:
            return on_machine[self._servers[spot.server].machine] - 1, on_server[spot.server] - 1

        spots = sorted((spot for spot in plan.seats if spot.server not in self._relieved), key=company, reverse=True)
        for spot in spots:
            report, (machine, server) = self._servers[spot.server], company(spot)
            if self._placer.is_overfull(spot) and self._move(plan, spot, Wish(needs), "it is short of memory"):
                return
            if report.foreign_load > _BUSY:
                quiet = Wish(needs, allows=_apart_from(report), crowding_below=(machine, server + 1), wants_quiet=True)
                if self._move(plan, spot, quiet, "other programs keep its cores busy"):
                    return
        if spots and company(spots[0]) > (0, 0):
            self._move(plan, spots[0], Wish(needs, crowding_below=company(spots[0])), "the instances can spread out")

    def _move(self, plan: Plan, source: Spot, wish: Wish, reason: str) -> bool:
        def allows(spot: Spot, report: Report) -> bool:
            return spot != source and plan.allows(spot, report) and (not wish.allows or wish.allows(spot, report))

        others = (plan.seats - Counter([source])).elements()
        if not (found := self._placer.place(wish._replace(held=others, allows=allows), 1)):
            return False
        log.info("%s %s moves from %s to %s: %s.", *plan.deployment.key, source.server, found[0].server, reason)
        plan.seats.update(found)
        plan.moving[source] += 1
        self._relieved.add(source.server)
        return True


def _apart_from(source: Report) -> Callable[[Spot, Report], bool]:
    """On the same machine, the router would count as another program, and push the instances around."""
    return lambda spot, report: report.machine != source.machine
