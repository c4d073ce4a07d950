"""What a master is started with, and whatever starts its model servers."""

from pathlib import Path
from typing import NamedTuple, Protocol

from ..config.server import ServerSettings
from ..transport.records import Address, Keys
from .startup import LoneHandler


class ClusterConfig(NamedTuple):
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

    async def close(self) -> None:
        """Ends all the servers."""
