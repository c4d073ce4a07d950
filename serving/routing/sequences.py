"""`sequenceBatching` in a router: each sequence keeps to one model server."""

import hashlib
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..errors import BadRequest
from ..transport.wire import SEQUENCE_ID, SEQUENCE_START, Request, sequence_starts

if TYPE_CHECKING:
    from .replica_set import Replica

_MAX_ID_LENGTH = 256
_MAX_REMEMBERED = 100_000


def name_sequence(request: Request) -> None:
    """Puts its id under the header that handlers read. A request without one opens a sequence, as in TorchServe."""
    given = {name.lower(): value for name, value in request.headers.items()}
    sequence = given.get(SEQUENCE_ID) or f"ts-seq-{uuid.uuid4()}"
    if len(sequence) > _MAX_ID_LENGTH or not sequence.isprintable():
        raise BadRequest(f"{SEQUENCE_ID} has at most {_MAX_ID_LENGTH} printable characters.")
    if start := given.get(SEQUENCE_START) if given.get(SEQUENCE_ID) else "true":
        request.headers[SEQUENCE_START] = start
    request.headers[SEQUENCE_ID] = sequence


class Homes:
    """A new sequence goes by a hash, on which all routers agree. It is remembered, since servers come and go."""

    def __init__(self) -> None:
        self._homes: OrderedDict[str, tuple[Replica, float]] = OrderedDict()  # With the time of the last request.

    def find(self, request: Request, replicas: Sequence["Replica"], now: float, max_idle: float) -> "Replica | None":
        """It may be one that is gone."""
        sequence = request.headers[SEQUENCE_ID]
        home, used_at = self._homes.pop(sequence, (None, 0.0))
        if now - used_at > max_idle or (home not in replicas and sequence_starts(request)):
            home = None
        if home := home or max(replicas, key=lambda each: _weight(sequence, each), default=None):
            self._homes[sequence] = home, now
        if len(self._homes) > _MAX_REMEMBERED:
            self._homes.popitem(last=False)
        return home


def _weight(sequence: str, replica: "Replica") -> bytes:
    return hashlib.sha256(f"{replica.server.address} {sequence}".encode()).digest()
