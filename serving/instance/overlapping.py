"""The two ways in which an instance's requests overlap. Each comes alone, and is answered as soon as it is done."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor

from ..transport.wire import Abandon, Batch, Results, ToInstance
from .batching import Task
from .channel import Channel
from .runner import Runner

log = logging.getLogger("torchkiln.serve")


class Threads:
    """`kiln.concurrency` and `asyncCommunication`: a call for each request, with a thread and a context of its own."""

    def __init__(self, runner: Runner, channel: Channel, count: int) -> None:
        self._runner, self._channel = runner, channel
        self._threads, self._calls = ThreadPoolExecutor(count, "kiln-request"), dict[int, Runner]()

    def take(self, message: ToInstance) -> None:
        if isinstance(message, Batch):
            self._calls[message.first] = self._runner.fork()
            self._threads.submit(self._run, message)
        elif isinstance(message, Abandon) and (runner := self._calls.get(message.number)):
            runner.notify_abandoned()

    def _run(self, batch: Batch) -> None:
        try:
            self._channel.send(self._calls[batch.first].run(batch))
            del self._calls[batch.first]
        except BaseException:  # Such as the handler's SystemExit, which on the main thread would end the process too.
            log.exception("The worker exits.")
            os._exit(1)


class Steps:
    """TorchServe's `continuousBatching`: each call takes all running requests one step further."""

    def __init__(self, runner: Runner, channel: Channel) -> None:
        self._runner, self._channel = runner, channel
        self._running: dict[Task, float] = {}  # With the time when each came.

    def take(self, message: ToInstance) -> None:
        """Returns when there is a message to read, or nothing left to do."""
        if isinstance(message, Batch):
            self._running[self._runner.open(message)] = time.perf_counter()
        while self._running and not self._channel.has_message():
            self._runner.step(stepping := [task for task in self._running if not task.reply])
            for task, since in list(self._running.items()):
                if task.reply:
                    del self._running[task]
                    updates, seconds = self._runner.context.metrics.take_updates(), time.perf_counter() - since
                    self._channel.send(Results(task.number, [task.reply], updates, seconds, [len(stepping)]))
