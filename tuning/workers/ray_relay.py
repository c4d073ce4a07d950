"""A store whose calls travel as Ray's own messages to the driver, which makes them.

So the tuner opens no port and needs no token, workers learn no database's password, and Ray's TLS covers the study.
"""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..records import State
from ..storage.store import Additions, Changes, Claim, Grant, Store, StoreUnreachable, StudyRow, Update, Write


class _Mailbox:
    """An actor. A driver cannot be called, so it collects the calls here."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[tuple[int, str, tuple[Any, ...]]] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._tickets = itertools.count()

    async def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        ticket = next(self._tickets)
        answer = self._answers[ticket] = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((ticket, method, arguments))
        return await answer

    async def exchange(self, answers: dict[int, Any]) -> list[tuple[int, str, tuple[Any, ...]]]:
        """Delivers the driver's answers, and waits for more calls."""
        for ticket, answer in answers.items():
            if not (future := self._answers.pop(ticket)).done():  # Ray cancels the calls of a cancelled task.
                future.set_result(answer)
        return [await self._calls.get(), *(self._calls.get_nowait() for _ in range(self._calls.qsize()))]


class RelayedStore:
    address: str | None = None

    def __init__(self, mailbox: Any, folder: Path) -> None:
        self._mailbox, self.folder = mailbox, folder

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not self.folder.is_dir():  # On a shared file system, a trial finds the checkpoints of its lost attempt.
            self.folder = Path.cwd()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            error, result = ray.get(self._mailbox.call.remote(method, arguments))
        except ray.exceptions.RayActorError as cause:
            raise StoreUnreachable("The script that runs the study cannot be reached through Ray.") from cause
        if error:
            raise error
        return result

    def studies(self) -> list[StudyRow]:
        return self._call("studies")

    def define(self, name: str, spec: dict[str, Any]) -> list[str]:
        return self._call("define", name, spec)

    def changes(self, name: str, since: int) -> Changes:
        return self._call("changes", name, since)

    def claim(self, name: str, claim: Claim) -> Grant:
        return self._call("claim", name, claim)

    def update(self, name: str, number: int, update: Update) -> State:
        return self._call("update", name, number, update)

    def enqueue(self, name: str, additions: Additions) -> None:
        self._call("enqueue", name, additions)

    def delete(self, name: str, write: Write) -> None:
        self._call("delete", name, write)


@contextlib.contextmanager
def relayed(store: Store) -> Iterator[RelayedStore]:
    # On the driver's node, the mailbox outlasts the loss of any other.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    # An actor that asks for no resource is placed by a random node, which may be too new to know of this one.
    mailbox = ray.remote(num_cpus=0, memory=1, max_concurrency=10_000, scheduling_strategy=here)(_Mailbox).remote()
    thread = threading.Thread(target=_answer_calls, args=(mailbox, store), name="kiln-studies", daemon=True)
    thread.start()
    try:
        yield RelayedStore(mailbox, store.folder.resolve())
    finally:
        ray.kill(mailbox)
        thread.join()


def _answer_calls(mailbox: Any, store: Store) -> None:
    answers: dict[int, Any] = {}
    with contextlib.suppress(ray.exceptions.RayError):  # The mailbox is gone. If that is untimely, the workers say so.
        while True:
            calls = ray.get(mailbox.exchange.remote(answers))
            answers = {ticket: _answer(store, method, arguments) for ticket, method, arguments in calls}


def _answer(store: Store, method: str, arguments: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    try:
        return None, getattr(store, method)(*arguments)
    except Exception as error:  # The worker raises it.
        return error, None
