"""The master's connections to the model servers that its fleet names, with the last report of each."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable

from ..model_server.deployment import Key
from ..network.link import Address, Link, LinkClosed
from ..network.messages import Adopt, Orders, Report

log = logging.getLogger("torchkiln.serve")

SILENCE_SECONDS = 10  # A server whose process lives but has not reported for so long is taken to be stuck.


class Member:
    link: Link

    def __init__(self, address: Address) -> None:
        self.address = address
        self.report: Report | None = None
        self.orders: Orders | None = None  # The last that it was sent.
        self.silence = 0.0

    @property
    def is_up(self) -> bool:
        return bool(self.report) and self.link.is_open and self.silence < SILENCE_SECONDS

    def order(self, orders: Orders) -> None:
        if orders != self.orders:
            self.orders = orders
            self.link.send(orders)


class Roster:
    def __init__(
        self,
        secret: str,
        on_arrival: Callable[[str, Report], None],
        on_news: Callable[[], None],
        ship: Callable[[str, Key], Awaitable[None]],
    ) -> None:
        self.members: dict[str, Member] = {}
        self._secret, self._on_arrival, self._on_news, self._ship = secret, on_arrival, on_news, ship

    def reports(self) -> dict[str, Report]:
        return {name: each.report for name, each in sorted(self.members.items()) if each.report and each.is_up}

    def update(self, addresses: dict[str, Address | None], seconds: float) -> None:
        """After `seconds` in which the master was able to listen."""
        for name, member in list(self.members.items()):
            if addresses.get(name) != member.address:
                self.members.pop(name).link.close()
            elif member.link.trouble:
                self._dial(name, member)
            elif member.silence < SILENCE_SECONDS <= member.silence + seconds:
                log.warning("%s has been silent for %d s. Its instances are placed elsewhere.", name, SILENCE_SECONDS)
            member.silence += seconds
        for name, address in addresses.items():
            if address and name not in self.members:
                self.members[name] = Member(address)
                self._dial(name, self.members[name])

    async def stop_all(self, drain_seconds: float) -> None:
        async def stop(member: Member) -> None:
            with contextlib.suppress(LinkClosed, TimeoutError):
                await asyncio.wait_for(member.link.call("stop", drain_seconds), drain_seconds + 2)

        await asyncio.gather(*(stop(each) for each in self.members.values() if each.is_up))

    def _dial(self, name: str, member: Member) -> None:
        member.report = member.orders = None
        on_report = functools.partial(self._on_report, name, member)
        methods = {"ship": lambda _, key: self._ship(name, key)}
        member.link = Link(self._secret, on_report, lambda link: self._on_news(), methods).dial(member.address)
        member.link.send(Adopt())

    def _on_report(self, name: str, member: Member, link: Link, report: Report) -> None:
        was_up, before = member.is_up, member.report
        member.report, member.silence = report, 0
        if not was_up:
            self._on_arrival(name, report)
        if not (was_up and before and _gist(before) == _gist(report)):
            self._on_news()


def _gist(report: Report) -> object:
    """What is worth a step at once."""
    models = [(key, each.load_error, len(each.workers), len(each.ready)) for key, each in report.models.items()]
    return report.devices, models
