"""A request on its way to an instance, and its answer on the way back."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from ..wire import Reply, Request, error_reply

MOST_UNREAD_BYTES = 64 << 20  # Of a stream, whose handler does not wait for a slow client.


class Job:
    __slots__ = (
        *("_replies", "_unread_bytes", "_waiter", "crashes", "has_streamed", "is_done", "is_suspect", "queued_at"),
        *("request", "started_at", "withdraw"),
    )

    def __init__(self, request: Request) -> None:
        self.request = request
        self.queued_at = self.started_at = time.monotonic()
        self.crashes = 0
        self.is_suspect = False  # It was in a batch that failed, and now runs alone.
        self.has_streamed = False  # Then it cannot run again.
        self.is_done = False
        self.withdraw: Callable[[Job], None] | None = None  # Set by the queue that takes it.
        self._replies: deque[Reply] = deque()
        self._unread_bytes = 0
        self._waiter: asyncio.Future[None] | None = None

    @property
    def has_more(self) -> bool:
        return bool(self._replies) or not self.is_done

    async def next_reply(self) -> Reply:
        if not self._replies:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        reply = self._replies.popleft()
        self._unread_bytes -= len(reply.body)
        return reply

    def stream(self, reply: Reply) -> None:
        self.has_streamed = True
        if self._unread_bytes > MOST_UNREAD_BYTES:
            self.finish(error_reply(507, f"The client is more than {MOST_UNREAD_BYTES >> 20} MiB behind the stream."))
        elif reply.is_error:
            self.finish(reply)
        elif not self.is_done:
            self._deliver(reply)

    def finish(self, reply: Reply) -> None:
        if not self.is_done:
            self.is_done = True
            self._deliver(reply)

    def abandon(self) -> None:
        """The client has left."""
        if not self.is_done:
            self.finish(error_reply(499, "The client has left."))
            if self.withdraw:
                self.withdraw(self)

    def _deliver(self, reply: Reply) -> None:
        self._replies.append(reply)
        self._unread_bytes += len(reply.body)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
