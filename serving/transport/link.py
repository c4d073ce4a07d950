"""A link between two members of a cluster: messages, and calls that return. In one process, it is function calls."""

import asyncio
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from ..errors import ServingError, Unavailable
from .messages import Answer, Call, Offer, Question, Return
from .records import Address

log = logging.getLogger("torchkiln.serve")


class LinkClosed(Unavailable):
    pass


class Endpoint:
    """What a link delivers to."""

    def on_open(self, link: "Link") -> None:
        pass

    def on_message(self, link: "Link", message: Any) -> None:
        pass

    async def on_call(self, link: "Link", question: Any) -> Any:
        raise NotImplementedError

    def on_close(self, link: "Link") -> None:
        pass


class Link:
    """What is sent before it opens waits, and what is sent after it has closed is dropped."""

    is_remote = False  # Only then can it be lost.
    is_stranger = False  # The other side has answered, and is not of this cluster.

    def __init__(self, endpoint: Endpoint) -> None:
        self.is_open = False
        self.trouble: str | None = None  # Why it has closed.
        self._endpoint, self._unsent = endpoint, list[Any]()
        self.send: Callable[[Any], None] = self._unsent.append
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Return]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def call(self, question: Question) -> Any:
        if self.trouble:
            raise LinkClosed(self.trouble)
        self._calls[number := next(self._numbers)] = future = asyncio.Future[Return]()
        try:
            self.send(Call(number, question))
            result = await future
        finally:
            del self._calls[number]
        if result.error:
            raise ServingError(*result.error)
        return result.value

    def open(self, send: Callable[[Any], None]) -> None:
        self.is_open, self.send = True, send
        for message in self._unsent:
            send(message)
        self._endpoint.on_open(self)

    def close(self, trouble: str = "the connection was closed") -> None:
        if not self.trouble:
            self.is_open, self.trouble, self.send = False, trouble, lambda message: None
            for future in self._calls.values():
                if not future.done():
                    future.set_exception(LinkClosed(trouble))
            self._endpoint.on_close(self)

    def receive(self, message: Any) -> None:
        if type(message) is Call:
            self.spawn(self._answer(message))
        elif type(message) is not Return:
            self._endpoint.on_message(self, message)
        elif (future := self._calls.get(message.number)) and not future.done():
            future.set_result(message)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, call: Call) -> None:
        try:
            value = await self._endpoint.on_call(self, call.question)
            self.send(Return(call.number, value))
        except Exception as error:  # Even of a fault of ours the caller must hear, or it would wait for ever.
            if not isinstance(error, ServingError):
                log.exception("The call %s has failed.", type(call.question).__name__)
                error = ServingError(f"{type(error).__name__}: {error}")
            text = str(error).encode(errors="backslashreplace").decode()
            self.send(Return(call.number, None, (text, error.status, error.type_name)))


class Network(Protocol):
    def dial(self, address: Address, endpoint: Endpoint) -> Link:
        """Returns at once."""


class LocalNetwork:
    """For a cluster of one process. Messages are passed as they are, and never encoded."""

    def __init__(self) -> None:
        self._listeners: defaultdict[Address, asyncio.Future[Endpoint]] = defaultdict(asyncio.Future)

    def listen(self, address: Address, endpoint: Endpoint) -> None:
        self._listeners[address].set_result(endpoint)

    def dial(self, address: Address, endpoint: Endpoint) -> Link:
        def connect(listener: asyncio.Future[Endpoint]) -> None:
            far = Link(listener.result())
            far.open(_sender_to(near))
            near.open(_sender_to(far))

        near = Link(endpoint)
        self._listeners[address].add_done_callback(connect)
        return near


def _sender_to(link: Link) -> Callable[[Any], None]:
    """A request and its answer arrive at once. All else waits for the loop's next turn, so no sender is re-entered."""
    receive, call_soon, waiting = link.receive, asyncio.get_running_loop().call_soon, 0

    def receive_later(message: Any) -> None:
        nonlocal waiting
        waiting -= 1
        receive(message)

    def send(message: Any) -> None:
        nonlocal waiting
        if not waiting and type(message) in (Offer, Answer):  # Messages keep their order.
            return receive(message)
        waiting += 1
        call_soon(receive_later, message)

    return send
