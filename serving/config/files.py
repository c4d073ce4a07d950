"""Settings files, read within limits."""

import os
import re
from pathlib import Path
from typing import Any

import javaproperties
import yaml

from ..errors import SettingError

MOST_BYTES = 1 << 20
DEEPEST = 64
MOST_VALUES = 200_000


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise SettingError(f"{path.name} is larger than {MOST_BYTES >> 20} MiB.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SettingError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise SettingError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


def read_properties(path: Path) -> dict[str, str]:
    # To Java, a space after a closing backslash would end the value.
    text = "\n".join(line.strip() for line in read_text(path).split("\n"))
    try:
        return {key.lower(): _expand_variables(value) for key, value in javaproperties.loads(text).items()}
    except javaproperties.InvalidUEscapeError as error:
        raise SettingError(f"{path.name}: {error}. Write a backslash twice.") from None


def _expand_variables(value: str) -> str:
    try:
        return re.sub(r"\$\$(\w+)\$\$", lambda match: os.environ[match[1]], value)
    except KeyError as error:
        raise SettingError(f"The environment variable {error} is not set.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        _check_extent(text, path.name)
        content = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise SettingError(f"{path.name} is not plain YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise SettingError(f"{path.name} must hold lines such as `batchSize: 8`, with a space after the colon.")
    return content or {}


def _check_extent(text: str, name: str) -> None:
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
        if values > MOST_VALUES:
            raise SettingError(f"{name} holds more than {MOST_VALUES:,} values.")
