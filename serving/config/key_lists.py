"""Lists of lasting keys, as a file or a variable holds them. No message repeats what was given: it may be a key."""

import re
import stat
from collections.abc import MutableMapping
from pathlib import Path
from typing import NamedTuple

from ..errors import SettingError
from .files import read_text
from .spelling import is_slip

VARIABLES = {"inference": "KILN_INFERENCE_KEYS", "management": "KILN_MANAGEMENT_KEYS"}
MIN_LENGTH, MAX_LENGTH = 20, 512
_MIN_DISTINCT = 7
_BEARER_TOKEN = re.compile(r"[\w.~+/-]+=*", re.ASCII)  # RFC 6750's b64token.
_PLACEHOLDER = re.compile(r"(change|replace).?me|your.?(api.?)?key|example|password|123456789", re.IGNORECASE)
_WORDS = re.compile(r"[A-Z]?[a-z]+([-_.][A-Z]?[a-z]+)*|[A-Z_.=-]+")
_ADVICE = "`openssl rand -hex 16` makes a key."


class KeyList(NamedTuple):
    keys: list[str]
    fault: str | None  # The first. The keys are then those that have none.


def parse_keys(text: str, source: str) -> KeyList:
    """Line ends or commas part the keys, and `#` begins a comment."""
    keys, faults = [], []
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        entries = re.sub(r"(^|\s)#.*", "", line).split(",")
        for place, key in enumerate(map(str.strip, entries), 1):
            if key and (flaw := _flaw(key)):
                which = f"key {place}" if len(entries) > 1 else "the key"
                faults.append(f"{source}, line {number}: {which} {flaw}. {_ADVICE}")
            elif key:
                keys.append(key)
    return KeyList(keys, faults[0] if faults else None if keys else f"{source} holds no key. {_ADVICE}")


def read_keys(path: Path, setting: str) -> KeyList:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return KeyList([], f"{path} is no regular file. {setting} takes one, which can be read again.")
    except OSError as error:  # Its name is left out, since the key itself may have been given in its place.
        return KeyList([], f"The file that {setting} names cannot be read: {error.strerror}.")
    try:
        return parse_keys(read_text(path), str(path))
    except SettingError as error:
        return KeyList([], str(error))


def take_variables(environment: MutableMapping[str, str]) -> dict[str, KeyList]:
    """By role. The variables are removed, so that no handler or other child inherits them."""
    for role, variable in VARIABLES.items():
        for name in environment.keys() - {variable}:
            if name.upper().startswith("KILN") and (is_slip(name, variable) or name.upper().startswith(variable)):
                raise SettingError(f"{name} is not read. Put keys in {variable}, or pass --{role}-keys-file.")
    return {role: parse_keys(environment.pop(name), name) for role, name in VARIABLES.items() if name in environment}


def _flaw(key: str) -> str | None:
    if not _BEARER_TOKEN.fullmatch(key):
        return "may hold only letters, digits and -._~+/, with = at its end. Write it alone, without quotes or a name"
    if not MIN_LENGTH <= len(key) <= MAX_LENGTH:
        return f"must have {MIN_LENGTH} to {MAX_LENGTH} characters"
    if len(set(key)) < _MIN_DISTINCT or key in (key * 2)[1:-1]:
        return "repeats itself, and could be guessed"
    # A heading that lacks its `#` must not become a key.
    if _PLACEHOLDER.search(key) or _WORDS.fullmatch(key):
        return "reads as words or a placeholder, and could be guessed"
    return None
