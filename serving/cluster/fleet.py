"""Whatever starts a cluster's model servers, and knows which of them live."""

from pathlib import Path
from typing import NamedTuple, Protocol

from ..config.server import ServerSettings
from ..master.control import Keys
from ..master.startup import LoneHandler
from ..network.link import Address


class Charter(NamedTuple):
    """What one `torchkiln serve` hands to each master that it starts."""

    settings: ServerSettings
    handler: LoneHandler | None
    scratch: Path
    secret: str
    cluster_id: str
    keys: Keys | None


class Fleet(Protocol):
    """Its servers outlive a master, and the next master's fleet finds them again."""

    async def members(self) -> dict[str, Address | None]:
        """Starts those that are missing. One that is still starting may have no address."""

    async def deliver(self, server: str, revision: str, parcel: Path) -> None:
        """Puts a model's packed files in the depot of a server that has one."""

    async def close(self) -> None:
        """Ends all the servers."""
