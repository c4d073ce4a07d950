"""Where studies are kept."""

from .database import Database
from .store import Store

DEFAULT_STORAGE = "sqlite:///kiln-studies.db"


def open_store(url: str, create: bool = True) -> Store:
    """Without `create`, a missing file or another program's database is an error, and is left as it is."""
    if url.lower().startswith(("http://", "https://")):
        from .remote import Remote  # httpx is slow to import.

        return Remote(url)
    return Database(url, create)
