"""TorchServe's three keys, in its key file, and the check of a request's key."""

import hmac
import json
import logging
import secrets
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ..archives.durable import replacing
from ..errors import InvalidKey, SettingError
from ..transport.records import Keys
from .lasting_keys import LastingKeys

log = logging.getLogger("torchkiln.serve")

Role = Literal["inference", "management", "API"]


class Tokens:
    """A key is derived from a seed and the cluster's secret, so that routers share only seeds over the network."""

    def __init__(
        self, path: Path | None, minutes: float, secret: str | None, lasting: Mapping[str, LastingKeys] | None = None
    ) -> None:
        """A router that has joined a cluster keeps no file. `lasting` is by role, and stays with this router."""
        self.path, self.lasting = path and path.absolute(), lasting or {}
        self._seconds, self._secret = minutes * 60, (secret or secrets.token_hex()).encode()
        self._written = ""
        self._use({"API": (secrets.token_hex(), float("inf"))})
        self.adopt(self.renewed("management", "inference"))

    def check(self, role: Role, authorization: str | None) -> None:
        key, expiry = self._derived[role]
        scheme, _, given = (authorization or "").partition(" ")
        given = given.strip()
        is_hourly = secrets.compare_digest(given.encode(), key.encode()) and time.time() <= expiry
        if not (is_hourly or given in self.lasting.get(role, ())) or scheme.lower() != "bearer":
            action = "Authentication" if role == "API" else "Authorization"
            raise InvalidKey(f"Token {action} failed. Token either incorrect, expired, or not provided correctly")

    def is_key(self, text: str) -> bool:
        """Of any role, and so not for a log."""
        is_hourly = any(secrets.compare_digest(text.encode(), key.encode()) for key, _ in self._derived.values())
        return is_hourly or any(text in keys for keys in self.lasting.values())

    def renewed(self, *roles: Role) -> Keys:
        return self.keys | {role: (secrets.token_hex(), time.time() + self._seconds) for role in roles}

    def adopt(self, keys: Keys) -> None:
        text = json.dumps({role: self.describe(keys, role) for role in keys}, indent=2)
        if self.path and text != self._written:
            try:
                with replacing(self.path) as file:
                    file.write(text.encode())
            except OSError as error:
                raise SettingError(f"{self.path} cannot be written: {error.strerror}. Set key_file.") from None
        self._use(keys)
        self._written = text

    def follow(self, keys: Keys) -> None:
        """Keys that the other routers take already, so they hold even if the file cannot be written."""
        self._use(keys)
        try:
            self.adopt(keys)
        except SettingError as error:
            log.error("%s", error)

    def close(self) -> None:
        # Another server may have replaced it.
        if self.path and self.path.is_file() and self.path.read_text() == self._written:
            self.path.unlink()

    def describe(self, keys: Keys, role: str) -> dict[str, str]:
        seed, expiry = keys[role]
        if role == "API":
            return {"key": self._derive(seed)}
        expiration = f"{datetime.fromtimestamp(expiry, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        return {"key": self._derive(seed), "expiration time": expiration}

    def _use(self, keys: Keys) -> None:
        self.keys = keys
        self._derived = {role: (self._derive(seed), expiry) for role, (seed, expiry) in keys.items()}

    def _derive(self, seed: str) -> str:
        return hmac.digest(self._secret, f"client key {seed}".encode(), "sha256")[:16].hex()
