"""The registered models and workflows, as a file that outlives the server."""

import contextlib
from pathlib import Path

import filelock
from pydantic import BaseModel, ValidationError

from ..archives.durable import replacing
from ..errors import Conflict, ServingError, SettingError, summarize
from ..transport.records import Entry, WorkflowEntry

VERSION = 2
_LOCK_SECONDS = 5


class _Header(BaseModel):
    version: int


class State(_Header):
    models: list[Entry]
    # By name, the version that the operator's settings last made the default. Version 1 did not record it.
    operator_defaults: dict[str, str] | None = None
    workflows: list[WorkflowEntry] = []


class StateFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen: bytes | None = None  # What it held when this server last read or wrote it.

    def read(self) -> State:
        path = self._path
        try:
            self._seen = path.read_bytes()
            text = self._seen.decode("utf-8-sig")
            if (version := _Header.model_validate_json(text).version) > VERSION:
                raise SettingError(f"{path} is of version {version}, from a newer torchkiln. Upgrade, or pass --ncs.")
            return State.model_validate_json(text)
        except FileNotFoundError:
            return State(version=VERSION, models=[])
        except (ValidationError, OSError, UnicodeError) as error:
            cause = summarize(error.errors()) if isinstance(error, ValidationError) else error
            message = f"The server's state in {path} cannot be read ({cause}). Mend it, or pass --ncs."
            raise SettingError(message) from None

    def write(self, entries: list[Entry], operator_defaults: dict[str, str], workflows: list[WorkflowEntry]) -> None:
        """Raises unless it is on the disk. It never writes over another server's changes."""
        path = self._path.resolve()  # A link stays a link.
        state = State(version=VERSION, models=entries, operator_defaults=operator_defaults, workflows=workflows)
        content = state.model_dump_json(indent=2, exclude=None if workflows else {"workflows"}).encode()
        try:
            with filelock.FileLock(f"{path}.lock", timeout=_LOCK_SECONDS):
                with contextlib.suppress(FileNotFoundError):
                    if path.read_bytes() != self._seen:
                        raise Conflict(
                            f"The server's state in {path} was changed by another server, or by hand. "
                            "Restart this server to read it, or give each server its own state_file."
                        )
                with replacing(path) as file:
                    file.write(content)
        except OSError as error:
            raise ServingError(
                f"The server's state cannot be saved in {path} ({error.strerror or error}), so a change would not "
                "survive a restart. Set state_file to a place that can be written, or pass --ncs."
            ) from None
        self._seen = content
