"""One request's copies on the model servers, and the one answer that its client gets."""

import asyncio
import time

from ..errors import NoRoom, Unavailable
from ..transport.messages import Answer, Cancel, Declined, Grant, Offer, Tie
from ..transport.wire import SEQUENCE_LOST, Reply, Request, error_reply, waited_too_long
from .pending import PendingRequest
from .prefixes import Hint
from .replica_set import Replica, ReplicaSet

_MAX_FULL = 3  # Then the other queues are no emptier.
_MAX_LOST = 3
_RETRY_SECONDS = 0.1  # For a rescue that has found no replica, or no budget.
_NOT_LOADED = "The model has no worker: the server's log says why."
_LOST = error_reply(502, "The model server went away while it held the request.")


class HedgedRequest(PendingRequest):
    """Unless the handler is known to be idempotent, a copy starts only once it is granted, and only one copy is."""

    _copies: tuple[Replica, ...] = ()  # Where a copy lives that we still want.
    _backups: tuple[Replica, ...] = ()
    _full: tuple[Replica, ...] = ()
    _cancelled: tuple[Replica, ...] = ()  # They have yet to confirm it, so they cannot take a new copy.
    _lost = _crashes = 0
    _waited = 0.0
    _has_started = _needs_grant = _is_held = _is_admitted = False
    _failure: Reply | None = None  # Of one copy, while another may yet succeed.
    _timer: asyncio.TimerHandle | None = None

    def __init__(self, request: Request, replica_set: ReplicaSet, version: str | None, hint: Hint | None) -> None:
        """`version` is as the client has named it."""
        super().__init__(request)
        self._set, self._version, self.hint = replica_set, version, hint

    def send_or_hold(self) -> None:
        if self._set.held or not self.send():
            self._hold()

    def send(self) -> bool:
        """Sends a first copy, or gives up. False if it must wait for a replica."""
        replicas, now = self._set, time.monotonic()
        settings, waited, passed_over = (
            replicas.deployment.settings,
            now - self.admitted_at,
            self._full + self._cancelled,
        )
        home = replicas.home_of(self.request, now) if settings.sequence_batching else None
        replica = replicas.choose(now, passed_over, self.hint, home) if len(self._full) < _MAX_FULL else None
        if home and home not in replicas.replicas:
            self.finish(SEQUENCE_LOST)
        elif self._is_held and 0 < settings.client_timeout_in_mills < waited * 1000:
            self.finish(waited_too_long(settings.client_timeout_in_mills))
        elif replica:
            self._release()
            # A server in this process gets no backup and cannot be lost, so a grant would tell nothing.
            self._has_started = False
            self._needs_grant = replica.link.is_remote and not (replicas.is_idempotent or home)
            if len(replicas.replicas) > 1 and replicas.backups.delay is not None and self._may_duplicate:
                self._wake_in(replicas.backups.delay)
            self._waited = waited
            self._offer(replica, now)
            return True
        elif self._full or not replicas.may_hold(waited):
            has_failed = self._is_held and replicas.has_failed_to_load
            self.refuse(Unavailable(_NOT_LOADED) if has_failed else NoRoom(replicas.deployment.key[0], self._version))
        return self.is_done

    def on_claim(self, replica: Replica) -> None:
        if replica in self._copies:  # Otherwise it has been sent `Cancel`.
            self._has_started = True
            replica.link.send(Grant(self.request.id))
            self._cancel_all_but(replica)

    def on_started(self) -> None:
        self._has_started, rescue_delay = True, self._set.backups.rescue_delay
        if self._timer and rescue_delay:
            self._wake_in(rescue_delay)

    def on_answer(self, replica: Replica, answer: Answer) -> None:
        replicas, reply, now = self._set, answer.reply, time.monotonic()
        replica.hear(answer.others, now)
        if replica not in self._copies:
            return
        if answer.is_last and reply.status >= 500 and len(self._copies) > 1:
            self._copies, self._failure = _without(self._copies, replica), reply
            return
        if self._backups or self._timer:
            self._cancel_all_but(replica)
            if replica in self._backups and not self.is_stream:
                replicas.count("won")
        if not answer.is_last:
            replicas.has_streamed = True
            return self.stream(reply)
        self._copies, self._waited = (), self._waited + answer.waited
        if replica.link.is_remote and not (self.is_stream or reply.is_error):
            replicas.backups.note_answer(now - self.admitted_at, self._waited)
        self.finish(reply)

    def on_declined(self, replica: Replica, declined: Declined) -> None:
        self._crashes = max(self._crashes, declined.crashes)
        if declined.reason == "no worker":
            replica.shun(time.monotonic())
            self._is_admitted = True
        elif declined.reason == "dropped":
            if self._backups:
                self._set.count("cancelled")
                self._set.backups.refund()
        elif replica in self._backups:  # Its queue may still have room for a first copy.
            self._backups = _without(self._backups, replica)
        else:
            self._full += (replica,)
        self._go_on_without(replica)

    def on_lost(self, replica: Replica) -> None:
        """Nobody can tell whether that server had begun, unless its copy still lacked the grant."""
        if replica in self._copies:
            self._lost, self._full, self._is_admitted = self._lost + 1, (), True
            may_have_run = self._has_started or not self._needs_grant
            if (may_have_run and not self._set.is_idempotent) or self.has_streamed or self._lost >= _MAX_LOST:
                self._failure = _LOST
        self._go_on_without(replica)

    @property
    def _may_duplicate(self) -> bool:
        is_bound = (self._needs_grant and self._has_started) or self._set.deployment.settings.sequence_batching
        return not (is_bound or self.is_stream or self._crashes or self._set.has_streamed)

    def _offer(self, replica: Replica, now: float, is_backup: bool = False, twin: Replica | None = None) -> None:
        self._copies += (replica,)
        replica.add_copy(self, now)
        seconds_left = self.deadline and self.deadline - now
        tells_start = self._timer is not None and self._set.backups.settings.cancel and not self._needs_grant
        terms = seconds_left, now - self.admitted_at, self._is_admitted and not is_backup, self._crashes, tells_start
        address = twin.server.address if twin else None
        replica.link.send(Offer(self._set.deployment.key, self.request, *terms, is_backup, address, self._needs_grant))

    def _wake_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._back_up)

    def _back_up(self) -> None:
        """With cancellation, a first backup is for a request that still waits, and a later one rescues a stuck one."""
        replicas, now, self._timer = self._set, time.monotonic(), None
        backups, is_tied = replicas.backups, replicas.backups.settings.cancel
        if not (self._copies and self._may_duplicate) or (self._has_started and not backups.rescue_delay):
            return
        replica = replicas.choose(now, self._copies + self._full + self._cancelled, self.hint)
        is_paid = bool(replica) and backups.spend()
        if is_tied and backups.rescue_delay and not (self._has_started or self._backups):
            self._wake_in(max(backups.rescue_delay, 2 * backups.long_latency))
        elif backups.rescue_delay and not is_paid:
            self._wake_in(max(backups.rescue_delay, _RETRY_SECONDS))
        if replica:
            replicas.count("sent" if is_paid else "denied")
        if replica and is_paid:
            twin = self._copies[0] if is_tied and not (self._has_started or self._needs_grant) else None
            self._backups += (replica,)
            self._offer(replica, now, is_backup=True, twin=twin)
            if twin:
                twin.link.send(Tie(self.request.id, replica.server.address))

    def _go_on_without(self, replica: Replica) -> None:
        if replica not in self._copies:
            self._cancelled = _without(self._cancelled, replica)
            return
        self._copies = _without(self._copies, replica)
        if self._failure and not self._copies:
            self.finish(self._failure)
        elif not self._copies and not self.send():
            self._hold()

    def _cancel_all_but(self, winner: Replica | None) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        for loser in _without(self._copies, winner):
            loser.link.send(Cancel(self.request.id))
            self._cancelled += (loser,)
        self._copies = (winner,) if winner in self._copies else ()

    def _hold(self) -> None:
        self._is_held = self._is_admitted = True
        self._set.hold(self)

    def _release(self) -> None:
        if self._is_held:
            self._is_held = False
            self._set.held.remove(self)

    def _on_finished(self) -> None:
        if self._copies or self._timer:
            self._cancel_all_but(None)
        self._release()
        if not self.refusal:
            self._set.note_request(self._version, time.monotonic() - self.admitted_at, self._waited)


def _without(replicas: tuple[Replica, ...], replica: Replica | None) -> tuple[Replica, ...]:
    return tuple(each for each in replicas if each is not replica)
