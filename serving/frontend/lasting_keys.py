"""The operator's own keys, which never expire, and which follow their files while the server runs."""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Iterable, MutableMapping
from pathlib import Path

from ..config.key_lists import VARIABLES, KeyList, read_keys, take_variables
from ..config.server import ServerSettings
from ..errors import SettingError

log = logging.getLogger("torchkiln.serve")

_POLL_SECONDS = 0.25


class LastingKeys:
    """One role's. They are looked up by a salted hash, so the time taken tells nothing of them, however many."""

    def __init__(self, role: str, from_variable: KeyList | None, path: Path | None) -> None:
        self._role, self.path, self._salt = role, path and path.absolute(), secrets.token_bytes(32)
        self._fixed = self._digests_at_start(from_variable)
        self._digests = self._fixed | self._digests_at_start(self._read() if path else None)
        self._fault: str | None = None

    def __contains__(self, key: str) -> bool:
        return self._digest(key) in self._digests

    def __len__(self) -> int:
        return len(self._digests)

    async def follow_file(self) -> None:
        """It acts once the file has stood still between two looks, so that it never takes half of a write."""
        seen = taken = None
        assert self.path
        while True:
            before, seen = seen, await asyncio.to_thread(_stamp, self.path)
            if seen == before and (seen != taken or self._fault):
                listed = await asyncio.to_thread(self._read)
                if await asyncio.to_thread(_stamp, self.path) == seen:
                    self._take(listed)
                    taken = seen
            await asyncio.sleep(_POLL_SECONDS)

    def _take(self, listed: KeyList) -> None:
        """A faulty file can revoke keys, but adds none. Keeping all the old ones would keep one that has leaked."""
        digests = self._fixed | self._digests_of(listed.keys)
        if listed.fault:
            digests &= self._digests
        if (digests, listed.fault) == (self._digests, self._fault):
            return
        self._digests, self._fault = digests, listed.fault
        if listed.fault:
            message = "%s Until that is mended, the file adds no key, and a key that cannot be read in it is refused."
            log.error(f"{message} Lasting %s keys left: %d.", listed.fault, self._role, len(self))
        else:
            log.info("%s has changed. Lasting %s keys: %d.", self.path, self._role, len(self))

    def _read(self) -> KeyList:
        assert self.path
        return read_keys(self.path, f"{self._role}_keys_file")

    def _digests_at_start(self, listed: KeyList | None) -> frozenset[bytes]:
        if listed and listed.fault:
            raise SettingError(listed.fault)
        return self._digests_of(listed.keys if listed else ())

    def _digests_of(self, keys: Iterable[str]) -> frozenset[bytes]:
        return frozenset(map(self._digest, keys))

    def _digest(self, key: str) -> bytes:
        return hashlib.blake2s(self._salt + key.encode()).digest()


def lasting_keys(settings: ServerSettings, environment: MutableMapping[str, str]) -> dict[str, LastingKeys]:
    """For the roles that have any. Their variables leave the environment."""
    given = take_variables(environment)
    if given and settings.disable_token_authorization:
        names = " and ".join(VARIABLES[role] for role in given)
        raise SettingError(f"There are keys in {names}, but --disable-token-auth asks for none. Remove one of the two.")
    files = {"inference": settings.inference_keys_file, "management": settings.management_keys_file}
    return {role: LastingKeys(role, given.get(role), path) for role, path in files.items() if path or role in given}


def _stamp(path: Path) -> tuple[int, ...]:
    """Of what the path leads to now: Kubernetes updates a Secret by swapping a link on the way."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
