"""A request as its client's protocol sees it: the replies that have come, and whether more will."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import Self

from ..errors import ServingError
from ..transport.wire import CLIENT_LEFT, TOO_LATE, Reply, Request, error_reply

MAX_UNREAD_BYTES = 64 << 20  # Of a stream, whose handler does not wait for a slow client.


class PendingRequest:
    is_stream = False  # Also if its client has only asked for one.
    has_streamed = False
    is_done = False
    deadline: float | None = None
    refusal: ServingError | None = None  # Found after it was admitted. `next_reply` raises it.
    on_reply: Callable[[], None] | None = None  # Called once, for the next reply.
    _unread_bytes = 0
    _deadline_timer: asyncio.TimerHandle | None = None

    def __init__(self, request: Request) -> None:
        self.request, self.admitted_at = request, time.monotonic()
        self.replies: deque[Reply] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.abandon()

    @property
    def has_more(self) -> bool:
        return bool(self.replies) or not self.is_done

    async def next_reply(self) -> Reply:
        if not self.replies:
            self.on_reply = (arrival := asyncio.Event()).set
            await arrival.wait()
        reply = self.replies.popleft()
        if self.refusal:
            raise self.refusal
        self._unread_bytes -= len(reply.body)
        return reply

    def expire_in(self, seconds: float) -> None:
        if seconds <= 0:
            return self.finish(TOO_LATE)
        self.deadline = self.admitted_at + seconds
        self._deadline_timer = asyncio.get_running_loop().call_later(seconds, self.finish, TOO_LATE)

    def stream(self, reply: Reply) -> None:
        self.is_stream = self.has_streamed = True
        if self._unread_bytes > MAX_UNREAD_BYTES:
            self.finish(error_reply(507, f"The client is more than {MAX_UNREAD_BYTES >> 20} MiB behind the stream."))
        elif not self.is_done:
            self._deliver(reply)

    def finish(self, reply: Reply) -> None:
        if not self.is_done:
            self.is_done = True
            if self._deadline_timer:
                self._deadline_timer.cancel()
            self._deliver(reply)
            self._on_finished()

    def refuse(self, error: ServingError) -> None:
        if not self.is_done:
            self.refusal = error
            self.finish(error_reply(error.status, str(error)))

    def abandon(self) -> None:
        self.finish(CLIENT_LEFT)

    def _on_finished(self) -> None:
        raise NotImplementedError

    def _deliver(self, reply: Reply) -> None:
        self.replies.append(reply)
        self._unread_bytes += len(reply.body)
        if notify := self.on_reply:
            self.on_reply = None
            notify()
