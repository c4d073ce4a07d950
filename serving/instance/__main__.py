"""`python -m torchkiln.serving.instance SOCKET`, with an inherited file descriptor or a path."""

import contextlib
import faulthandler
import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback

from ..model_server.hardware.topology import pin
from ..transport import wire
from .channel import Channel
from .overlapping import Steps, Threads
from .runner import CALLED, Runner
from .validation import measure

_EXIT_SECONDS = 3  # For the handler's own clean-up, once the server has hung up.
_MAX_LOGGED_IDS = 32
_OBJECTS_BETWEEN_COLLECTIONS = 49_999  # While loading. At Python's 700, collecting is a fifth of importing torch.


def main(channel: Channel) -> None:
    if not (launch := channel.receive()):
        return
    pin(os.getpid(), launch.cpus)  # Before the model is loaded, so that its memory lies on these cores' NUMA node.
    name = f"{launch.recipe.name} {launch.recipe.version} [{os.getpid()}]"
    logging.basicConfig(level=logging.INFO, format=f"%(asctime)s %(levelname)s {name} %(requests)s%(message)s")
    logging.root.handlers[0].addFilter(_name_requests)
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        runner = Runner(launch, channel.ledger, channel.send)
        channel.send(wire.Loading(runner.context.metrics.take_updates()))
        for _ in runner.warm_up():
            channel.send(wire.Loading([]))
        measurement = measure(runner.samples(), launch.gpu) if launch.measures else None
    except (Exception, SystemExit):  # Whatever the handler raises is reported as the reason.
        channel.send(wire.LoadFailure(traceback.format_exc().encode(errors="backslashreplace").decode()))
        return
    if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # Otherwise the handler has chosen for itself.
        gc.set_threshold(*thresholds)
    gc.collect()
    gc.freeze()  # A full collection over torch's objects would stall a request for a tenth of a second.
    channel.send(wire.Ready(measurement, runner.is_idempotent, runner.not_compiled))
    threads, overlapping = launch.threads, _overlapping(launch, runner, channel)
    channel.may_stay_awake &= not overlapping  # It would take the interpreter from the calls that are running.
    while (message := channel.receive()) is not None:
        if isinstance(message, wire.Resize):
            _resize(threads, threads := message.threads)
        elif not overlapping:
            channel.send(runner.run(message), is_last=True)
        if overlapping:
            overlapping.take(message)


def _overlapping(launch: wire.Launch, runner: Runner, channel: Channel) -> Threads | Steps | None:
    if launch.overlap == "threads":
        return Threads(runner, channel, launch.concurrency)
    return Steps(runner, channel) if launch.overlap else None


def _name_requests(record: logging.LogRecord) -> bool:
    """By the ids that their answers carry in X-Request-ID."""
    names = []
    for task in CALLED.get(())[:_MAX_LOGGED_IDS]:
        own = task.processor.get_request_property("x-request-id")
        names.append(own if isinstance(own, str) and wire.CLIENTS_REQUEST_ID.fullmatch(own) else task.request.id)
    record.requests = f"[{' '.join(names)}] " if names else ""
    return True


def _resize(before: int, after: int) -> None:
    torch = sys.modules.get("torch")
    if torch and torch.get_num_threads() == before:  # Otherwise the handler has chosen for itself.
        torch.set_num_threads(after)


def _end_with_the_server(connection: socket.socket) -> None:
    """Also if the handler hangs, and with the processes that it started."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    hang_up.poll()
    time.sleep(_EXIT_SECONDS)
    os.killpg(0, signal.SIGKILL)
    os._exit(1)  # A container's first process is immune to its own signals.


if __name__ == "__main__":
    faulthandler.enable()
    with contextlib.suppress(PermissionError):  # Without a launcher, it leads a group already.
        os.setpgid(0, 0)
    own_channel = Channel(sys.argv[1])
    del sys.argv[1:]
    threading.Thread(target=_end_with_the_server, args=[own_channel.socket], daemon=True).start()
    try:
        main(own_channel)
    except ConnectionError:
        sys.exit(1)  # The server is gone.
    finally:
        own_channel.socket.shutdown(socket.SHUT_RDWR)  # A thread of the handler's may keep the process alive.
