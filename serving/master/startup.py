"""Which models a start loads: those that the operator names, and those that were registered before."""

import re
from typing import NamedTuple

from ..archives.manifest import Archive
from ..archives.store import ModelStore
from ..config.server import ServerSettings
from .state import Entry


class LoneHandler(NamedTuple):
    archive: Archive
    name: str | None
    workers: int | None


def startup_entries(settings: ServerSettings, store: ModelStore, saved: list[Entry]) -> list[Entry]:
    named: list[Entry] = []
    for item in settings.load_models:
        if item.lower() == "all":
            # The first version of a model is its default, so those that were there before stay ahead.
            urls = store.urls()
            named += [Entry(url=url) for url in dict.fromkeys([*(old.url for old in saved), *urls]) if url in urls]
        elif item.lower() != "standalone":
            match = re.fullmatch(r"([^=:/]+?)\s*=\s*(.+)", item)  # A URL's query has its own `=`.
            named.append(Entry(name=match[1], url=match[2]) if match else Entry(url=item))
    for name, versions in (settings.model_snapshot.models if settings.model_snapshot else {}).items():
        named += [Entry(name=name, url=str(each["marName"])) for each in versions.values() if "marName" in each]
    if not named:
        return saved

    entries, left = [], saved[:]
    for entry in named:
        # What the management API has changed since still holds.
        known = next((old for old in left if _is_same(old, entry)), None)
        if known:
            left.remove(known)
        entries.append((known or entry).model_copy(update={"name": entry.name, "is_from_operator": True}))
    return entries + [entry for entry in left if not entry.is_from_operator]


def _is_same(old: Entry, named: Entry) -> bool:
    return old.url == named.url and (old.name == named.name if named.name else not old.is_renamed)


def is_configured_default(settings: ServerSettings, name: str, version: str) -> bool:
    return any(str(layer.get("defaultVersion")).lower() == "true" for layer in settings.layers_for(name, version))
