"""TorchServe's three keys, in its key file."""

import json
import secrets
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ..errors import InvalidKey, SettingError

Role = Literal["inference", "management", "API"]


class Tokens:
    def __init__(self, path: Path, minutes: float) -> None:
        self.path = path.absolute()
        self._seconds = minutes * 60
        self._keys: dict[Role, tuple[str, float]] = {"API": (_new_key(), float("inf"))}
        self._written = ""
        self.renew("management", "inference")

    def key(self, role: Role) -> str:
        return self._keys[role][0]

    def check(self, role: Role, authorization: str | None) -> None:
        key, expiry = self._keys[role]
        scheme, _, given = (authorization or "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"
        if not is_right or time.time() > expiry:
            action = "Authentication" if role == "API" else "Authorization"
            raise InvalidKey(f"Token {action} failed. Token either incorrect, expired, or not provided correctly")

    def renew(self, *roles: Role) -> dict[str, dict[str, str]]:
        keys = self._keys | {role: (_new_key(), time.time() + self._seconds) for role in roles}
        content: dict[str, dict[str, str]] = {role: {"key": key} for role, (key, _) in keys.items()}
        for role in "management", "inference":
            content[role]["expiration time"] = f"{datetime.fromtimestamp(keys[role][1], UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        text = json.dumps(content, indent=2)
        try:
            # A temporary file is its owner's alone from the start, and readers never see half of it.
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
                file.write(text)
            Path(file.name).replace(self.path)
        except OSError as error:
            raise SettingError(f"{self.path} cannot be written: {error.strerror}. Set key_file.") from None
        self._keys, self._written = keys, text
        return content

    def close(self) -> None:
        if self.path.is_file() and self.path.read_text() == self._written:  # Another server may have replaced it.
            self.path.unlink()


def _new_key() -> str:
    return secrets.token_hex(16)
