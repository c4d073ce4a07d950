"""Which models a start loads: those that the operator names, and those that were registered before."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..archives.manifest import Archive
from ..archives.store import ModelStore
from ..config.server import ServerSettings
from ..config.server_keys import is_true
from ..config.spelling import plain
from ..transport.records import Entry
from .state import State


class LoneHandler(NamedTuple):
    archive: Archive
    name: str | None
    workers: int | None


def startup_entries(settings: ServerSettings, store: ModelStore, saved: list[Entry]) -> list[Entry]:
    # The first version of a model is its default, so those that were there before stay ahead.
    urls = store.urls() if "all" in map(str.lower, settings.load_models) else []
    named = _named(settings, [url for url in dict.fromkeys([*(old.url for old in saved), *urls]) if url in urls])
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


def _named(settings: ServerSettings, all_urls: Iterable[str] = ()) -> list[Entry]:
    named: list[Entry] = []
    for item in settings.load_models:
        if item.lower() == "all":
            named += [Entry(url=url) for url in all_urls]
        elif item.lower() != "standalone":
            match = re.fullmatch(r"([^=:/]+?)\s*=\s*(.+)", item)  # A URL's query has its own `=`.
            named.append(Entry(name=match[1], url=match[2]) if match else Entry(url=item))
    for name, versions in (settings.model_snapshot.models if settings.model_snapshot else {}).items():
        named += [Entry(name=name, url=str(each["marName"])) for each in versions.values() if "marName" in each]
    return named


def _is_same(old: Entry, named: Entry) -> bool:
    return old.url == named.url and (old.name == named.name if named.name else not old.is_renamed)


def operator_defaults(settings: ServerSettings, opened: Iterable[Entry]) -> dict[str, str]:
    """By name, the version that this start asks for. `--models all` asks for none."""
    return _defaults(settings, opened, {entry.url for entry in _named(settings)})


def earlier_operator_defaults(settings: ServerSettings, state: State) -> dict[str, str]:
    """For a state of version 1, they are worked out from the models that its start named."""
    if state.operator_defaults is not None:
        return state.operator_defaults
    return _defaults(settings, state.models, {entry.url for entry in state.models})


def _defaults(settings: ServerSettings, entries: Iterable[Entry], named_urls: set[str]) -> dict[str, str]:
    """The version that has `defaultVersion`, or else the first that is named."""
    chosen: dict[str, str] = {}
    for entry in entries:
        if entry.name and entry.version:
            layers = settings.layers_for(entry.name, entry.version)
            if any(plain(key) == "defaultversion" and is_true(layer[key]) for layer in layers for key in layer):
                chosen[entry.name] = entry.version
            elif entry.is_from_operator and entry.url in named_urls:
                chosen.setdefault(entry.name, entry.version)
    return chosen
