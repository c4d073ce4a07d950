"""A router's link to the master, which it keeps dialling while that is down."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from ..config.server import host_and_port
from ..errors import SettingError, Unavailable
from ..transport.link import Endpoint, Link, LinkClosed, Network
from ..transport.messages import AwaitWorkers, Change, ClusterStatus, Demand, Register
from ..transport.records import Address, Key, Workflow

_RESTART_SECONDS = 10  # For how long a change waits for a master that is down.


class MasterClient(Endpoint):
    def __init__(self, network: Network, address: Address, on_status: Callable[[ClusterStatus], None]) -> None:
        self.is_up = asyncio.Event()
        self.workflows: dict[str, Workflow] = {}  # By the last status.
        self._network, self.address, self._on_status = network, address, on_status
        self._link = self._last_closed = self._dial()

    def redial_if_closed(self) -> None:
        if self._link.trouble:
            self._link = self._dial()

    async def join(self) -> None:
        """A master that is restarting is waited for, and a stranger is not."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RESTART_SECONDS):
                while not (self.is_up.is_set() or self._last_closed.is_stranger):
                    await asyncio.sleep(0.02)
        if not self.is_up.is_set():
            cause = self._last_closed.trouble or "it does not answer"
            raise SettingError(f"Cannot join the master at {host_and_port(*self.address)}: {cause}.")

    def send(self, demand: Demand) -> None:
        if self._link.is_open:
            self._link.send(demand)

    async def call(self, change: Change) -> Any:
        """The master carries it out even if this call is cancelled."""
        try:
            if not self.is_up.is_set():
                await asyncio.wait_for(self.is_up.wait(), _RESTART_SECONDS)
            return await self._link.call(change)
        except TimeoutError:
            raise Unavailable("The master is down. Predictions go on, but nothing can be changed.") from None
        except LinkClosed:
            raise Unavailable("The master went down during the change. See whether it was made.") from None

    async def settled(self, key: Key) -> None:
        while True:
            with contextlib.suppress(Unavailable):  # Waiting changes nothing, so it can begin again with a new master.
                return await self.call(AwaitWorkers(key))

    def on_message(self, link: Link, status: ClusterStatus) -> None:
        self.is_up.set()
        self.workflows = status.workflows
        self._on_status(status)

    def on_close(self, link: Link) -> None:
        self._last_closed = link
        self.is_up.clear()

    def _dial(self) -> Link:
        link = self._network.dial(self.address, self)
        link.send(Register())
        return link
