"""The registered models, as a file that outlives the server."""

import logging
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..errors import SettingError, summarize

log = logging.getLogger("torchkiln.serve")

VERSION = 1


class Entry(BaseModel):
    """Only what was asked for, so that an edit of an archive or of config.properties holds from the next start on."""

    url: str
    name: str | None = None
    version: str | None = None
    handler: str | None = None
    settings: dict[str, Any] = {}  # Given through the management API.
    is_renamed: bool = False  # Its name is not the manifest's.
    is_default: bool = False
    is_from_operator: bool = False  # Named at the start, and not by a client.


class _Header(BaseModel):
    version: int


class _State(_Header):
    models: list[Entry]


def read_state(path: Path) -> list[Entry]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if (version := _Header.model_validate_json(text).version) > VERSION:
            raise SettingError(f"{path} is of version {version}, from a newer torchkiln. Upgrade, or pass --ncs.")
        return _State.model_validate_json(text).models
    except FileNotFoundError:
        return []
    except (ValidationError, OSError, UnicodeError) as error:
        cause = summarize(error) if isinstance(error, ValidationError) else error
        raise SettingError(f"The server's state in {path} cannot be read ({cause}). Mend it, or pass --ncs.") from None


def write_state(path: Path, entries: list[Entry]) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.write(_State(version=VERSION, models=entries).model_dump_json(indent=2))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        log.warning(
            "Changes will not survive a restart: %s cannot be written (%s). Set state_file.", path, error.strerror
        )
