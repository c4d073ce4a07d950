"""Settings files, read within limits."""

import io
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import javaproperties
import yaml

from ..errors import SettingError
from .spelling import is_slip

MAX_BYTES = 1 << 20
DEEPEST = 64
MAX_VALUES = 200_000
_PATTERN_ESCAPES = ".dDwWsSbB()[]{}?*+|^$"


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SettingError(f"{path.name} is larger than {MAX_BYTES >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SettingError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


class Property(NamedTuple):
    key: str  # In lower case.
    value: str
    source: str  # Its lines, as they are written.


def read_properties(path: Path, patterns: Collection[str]) -> list[Property]:
    """`patterns` are the keys whose values are regular expressions."""
    # To Java, a space after a closing backslash would end the value.
    text = "\n".join(line.strip() for line in read_text(path).split("\n"))
    properties = []
    try:
        for entry in javaproperties.parse(text):
            if isinstance(entry, javaproperties.KeyValue):
                key = entry.key.lower()
                value = _pattern_in(entry.source) if key in patterns else entry.value
                properties.append(Property(key, _expand_variables(value), entry.source))
    except javaproperties.InvalidUEscapeError as error:
        raise SettingError(f"{path.name}: {error}. Write a backslash twice.") from None
    return properties


def _pattern_in(source: str) -> str:
    r"""Java drops a lone backslash. `\w` would become a letter, and `\.` would match any character."""
    kept = re.sub(r"\\(.)", lambda match: "\\" * (match[1] in _PATTERN_ESCAPES) + match[0], source)
    (value,) = javaproperties.loads(kept).values()
    return value


def _expand_variables(value: str) -> str:
    try:
        return re.sub(r"\$\$(\w+)\$\$", lambda match: os.environ[match[1]], value)
    except KeyError as error:
        raise SettingError(f"The environment variable {error} is not set.") from None


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML would drop the earlier one, with all that is under it."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if (key.tag, key.value) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}. Join the two.")
                seen.add((key.tag, key.value))
        return node


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)

    def stream() -> io.StringIO:
        """Given a string, PyYAML's errors would quote the line, which may hold a secret."""
        opened = io.StringIO(text)
        opened.name = path.name
        return opened

    try:
        _check_extent(stream(), path.name)
        content = yaml.load(stream(), _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise SettingError(f"{path.name} is not plain YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise SettingError(f"{path.name} must hold lines such as `batchSize: 8`, with a space after the colon.")
    return content or {}


def misnamed(usual: Path) -> list[Path]:
    """The files beside a missing one whose names are near misses of its name. Notepad may have added `.txt`."""
    names = [] if usual.exists() or not os.access(usual.parent, os.R_OK) else os.listdir(usual.parent)
    stems = ((name, name.lower().removesuffix(".txt")) for name in names if abs(len(name) - len(usual.name)) <= 4)
    near = (name for name, stem in stems if stem[0].isalpha() and stem[-1].isalpha() and is_slip(stem, usual.name))
    return sorted(usual.with_name(name) for name in near)


def _check_extent(text: io.StringIO, name: str) -> None:
    """Counts an alias as all that it stands for, since a few lines of them can stand for billions of values."""
    values, sizes, open_collections = 0, {}, []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > DEEPEST:
            raise SettingError(f"{name} is nested more than {DEEPEST} deep.")
        if values > MAX_VALUES:
            raise SettingError(f"{name} holds more than {MAX_VALUES:,} values.")
