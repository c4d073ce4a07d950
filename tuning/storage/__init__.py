"""Where studies are kept."""

from .store import Store

DEFAULT_STORAGE = "sqlite:///kiln-studies.db"


def open_store(url: str) -> Store:
    from .database import Database

    return Database(url)
