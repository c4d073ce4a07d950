"""The master's links to the model servers that its fleet names, with the last report of each."""

import asyncio
import contextlib
import logging
from typing import Protocol

from ..transport.link import Endpoint, Link, LinkClosed, Network
from ..transport.messages import Adopt, Assignment, BundlePart, ReadBundle, Report, Stop
from ..transport.records import Address, HardwareChecks

log = logging.getLogger("torchkiln.serve")

_SILENCE_SECONDS = 10  # A server whose process lives but has not reported for so long is taken to be stuck.


class Observer(Protocol):
    def on_arrival(self, server: str, report: Report) -> None: ...
    def step_soon(self) -> None: ...
    async def read_bundle(self, question: ReadBundle) -> BundlePart: ...


class Member(Endpoint):
    link: Link

    def __init__(self, name: str, address: Address, observer: Observer) -> None:
        self.name, self.address, self._observer = name, address, observer
        self.report: Report | None = None
        self.silence = 0.0
        self._assignment: Assignment | None = None  # The last that it was sent.

    @property
    def is_up(self) -> bool:
        return bool(self.report) and self.link.is_open and self.silence < _SILENCE_SECONDS

    def dial(self, network: Network, checks: HardwareChecks | None) -> None:
        self.report = self._assignment = None
        self.link = network.dial(self.address, self)
        self.link.send(Adopt(checks))

    def assign(self, assignment: Assignment) -> None:
        if assignment != self._assignment:
            self._assignment = assignment
            self.link.send(assignment)

    def on_message(self, link: Link, report: Report) -> None:
        was_up, before = self.is_up, self.report
        self.report, self.silence = report, 0
        if not was_up:
            self._observer.on_arrival(self.name, report)
        if not (was_up and before and _gist(before) == _gist(report)):
            self._observer.step_soon()

    async def on_call(self, link: Link, question: ReadBundle) -> BundlePart:
        return await self._observer.read_bundle(question)

    def on_close(self, link: Link) -> None:
        if link.is_stranger and self.silence < 1:
            log.error("%s is not used: %s.", self.name, link.trouble)
        self._observer.step_soon()


class Membership:
    def __init__(self, network: Network, checks: HardwareChecks | None, observer: Observer) -> None:
        self.members: dict[str, Member] = {}
        self._network, self._checks, self._observer = network, checks, observer

    def reports(self) -> dict[str, Report]:
        return {name: each.report for name, each in sorted(self.members.items()) if each.report and each.is_up}

    def update(self, addresses: dict[str, Address | None], seconds: float) -> None:
        """After `seconds` in which the master was able to listen."""
        for name, member in list(self.members.items()):
            if addresses.get(name) != member.address:
                self.members.pop(name).link.close()
            elif member.link.trouble:
                member.dial(self._network, self._checks)
            elif member.silence < _SILENCE_SECONDS <= member.silence + seconds:
                log.warning("%s has been silent for %d s. Its instances are placed elsewhere.", name, _SILENCE_SECONDS)
            member.silence += seconds
        for name, address in addresses.items():
            if address and name not in self.members:
                self.members[name] = Member(name, address, self._observer)
                self.members[name].dial(self._network, self._checks)

    async def stop_all(self, drain_seconds: float) -> None:
        async def stop(member: Member) -> None:
            with contextlib.suppress(LinkClosed, TimeoutError):
                await asyncio.wait_for(member.link.call(Stop(drain_seconds)), drain_seconds + 2)

        await asyncio.gather(*(stop(each) for each in self.members.values() if each.is_up))


def _gist(report: Report) -> object:
    """What is worth a step at once."""
    models = report.models.items()
    return report.devices, [(key, x.attempt, x.load_error, len(x.workers), len(x.ready)) for key, x in models]
