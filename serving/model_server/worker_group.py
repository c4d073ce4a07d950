"""Keeps the wanted number of a model's instances alive, each on its share of the machine."""

import itertools
import logging
import time
from collections import Counter
from collections.abc import Sequence

from ..transport.records import Share
from .hardware.memory import MemoryGroups
from .instance import Instance, Owner, State

log = logging.getLogger("torchkiln.serve")

_LONGEST_PAUSE = 30.0


class WorkerGroup:
    def __init__(self, owner: Owner, groups: MemoryGroups) -> None:
        self.instances: list[Instance] = []
        self.ready: list[Instance] = []
        self.shares: list[Share] = []
        self.load_error: str | None = None  # Of the last attempt.
        self._owner, self._groups = owner, groups
        self._slots: Sequence[int | None] = ()  # The last that it had, for the worker that drains its queue.
        self._numbers = itertools.count(9000)  # As in TorchServe, where they are ports.
        self.forgive()

    def forgive(self) -> None:
        """The next start is tried at once."""
        self.load_error, self._pause, self._retry_at, self._failing_since = None, 1.0, 0.0, 0.0

    @property
    def summary(self) -> object:
        """The master is told at once when this changes."""
        return self.load_error, len(self.ready), len(self.instances)

    def reconcile(self, wanted: int) -> None:
        active = [each for each in self.instances if each.state is not State.STOPPING]
        current = sorted((each for each in active if not each.is_outdated), key=lambda each: not each.has_loaded)
        self._slots = self._owner.deployment.slots or self._slots
        current = _keep_placed(current, self._slots)
        for surplus in current[wanted:]:
            surplus.retire()
        free = self._assign_shares(current[:wanted])
        if time.monotonic() >= self._retry_at:
            missing = wanted - sum(not each.is_outdated for each in current[:wanted])
            # A start that has just failed has yet to say why, and to set the pause before the next.
            missing -= sum(each.state is State.STOPPING and not each.has_loaded for each in self.instances)
            for share in free[: max(missing, 0)]:
                self._start(share)
        outdated = [each for each in active if each.is_outdated]
        replaced = sum(each.state is State.READY and not each.is_outdated for each in current)
        for position, each in enumerate(outdated):
            if position >= wanted - replaced or not each.has_loaded:
                each.retire()
        self.ready = [each for each in self.instances if each.state is State.READY]

    def note_failed_start(self, cause: str) -> None:
        name, version = self._owner.deployment.key
        if cause != self.load_error:
            log.error("A worker of %s %s %s", name, version, cause)
        now = time.monotonic()
        self.load_error, self._failing_since = cause, self._failing_since or now
        self._retry_at, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        if now - self._failing_since >= self._owner.deployment.settings.max_retry_timeout_in_sec:
            log.error("%s %s is not tried again until it is scaled: maxRetryTimeoutInSec has passed.", name, version)
            self._retry_at = float("inf")

    def _assign_shares(self, instances: list[Instance]) -> list[Share]:
        """Moves only those whose share is gone. Returns the shares that are left."""
        free, displaced = self.shares[:], []
        for instance in instances:
            if instance.share in free:
                free.remove(instance.share)
            else:
                displaced.append(instance)
        for instance in displaced[: len(free)]:
            share = min(free, key=lambda share: share.node != instance.share.node)
            instance.move(share)
            if not instance.is_outdated:
                free.remove(share)
        return free

    def _start(self, share: Share) -> None:
        free = Counter(self._slots)
        free.subtract(each.gpu for each in self.instances if not (each.state is State.STOPPING or each.is_outdated))
        gpu = max(self._slots, key=free.__getitem__, default=None)
        try:
            self.instances.append(Instance(self._owner, next(self._numbers), share, gpu, self._groups))
        except OSError as error:
            self.note_failed_start(f"could not be started: {error}")


def _keep_placed(instances: list[Instance], slots: Sequence[int | None]) -> list[Instance]:
    """Retires those for which the master has no slot on their device."""
    free = Counter(slots)
    for instance in instances:
        free[instance.gpu] -= 1
        if free[instance.gpu] < 0:
            instance.retire()
    return [each for each in instances if each.state is not State.STOPPING]
