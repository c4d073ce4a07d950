"""Keeps a master running beside the command's own router, and replaces one that dies or hangs."""

import asyncio
import contextlib
import logging
import pickle
import subprocess
import sys

from ..config.server import host_and_port
from ..errors import ServingError, SettingError
from ..master.fleet import ClusterConfig
from ..master.service import JOURNAL
from ..transport.sockets import listen

log = logging.getLogger("torchkiln.serve")

REFUSAL = "refusal"  # A file in the scratch folder, with why a master could not start.
HEARTBEAT = "heartbeat"  # Another, which the master's event loop keeps touching.
HEARTBEAT_SECONDS = 0.5
STOP = b"s"  # On the master's standard input. A second one cuts its drain short.
_SILENCE_SECONDS, _STARTUP_SECONDS = 10, 120
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30


class Supervisor:
    """It holds the master's port, so that the address outlives each master."""

    def __init__(self, config: ClusterConfig) -> None:
        self._config, self._journal, wanted = config, config.scratch / JOURNAL, config.settings.master_address
        try:
            self._listener = listen(wanted)
        except OSError as error:
            message = f"Cannot listen on {host_and_port(*wanted)}: {error.strerror}. Set master_address."
            raise SettingError(message) from None
        self.address = wanted[0], self._listener.getsockname()[1]
        self._master: asyncio.subprocess.Process | None = None
        self._is_stopping = False

    async def run(self) -> None:
        """Raises if the first master never gets going."""
        loop, refusal, pause = asyncio.get_running_loop(), self._config.scratch / REFUSAL, _FIRST_PAUSE
        while not self._is_stopping:
            started, status = loop.time(), await self._watch(await self._start())
            cause = refusal.read_text() if refusal.exists() else None
            refusal.unlink(missing_ok=True)
            if self._is_stopping:
                return
            if not self._journal.exists():
                raise ServingError(cause or f"The master ended with status {status} before it was ready.")
            log.warning("The master has ended (%s), and is started again.", cause or f"status {status}")
            pause = _FIRST_PAUSE if loop.time() - started > 2 * pause else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def stop(self, cut_short: asyncio.Event) -> None:
        """Only a master can stop the servers, so one is started if need be."""
        self._is_stopping = True
        with self._listener:
            if not (self._master and self._master.returncode is None):
                if not self._journal.exists():
                    return
                await self._start()
            assert self._master
            self._tell(STOP)
            insisting = asyncio.create_task(self._insist_after(cut_short))
            await self._master.wait()
            insisting.cancel()

    async def _watch(self, master: asyncio.subprocess.Process) -> int:
        """Silence is counted in our own looks, so that a pause of the whole machine is none."""
        heartbeat, seconds_left = self._config.scratch / HEARTBEAT, float(_STARTUP_SECONDS)
        while seconds_left > 0:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(master.wait(), HEARTBEAT_SECONDS)
            seconds_left -= HEARTBEAT_SECONDS
            with contextlib.suppress(FileNotFoundError):
                heartbeat.unlink()
                seconds_left = _SILENCE_SECONDS
        log.warning("The master hangs, and is killed.")
        with contextlib.suppress(ProcessLookupError):
            master.kill()
        return await master.wait()

    async def _insist_after(self, cut_short: asyncio.Event) -> None:
        if self._journal.exists():  # Or it has nothing to drain.
            await cut_short.wait()
        self._tell(STOP)
        await asyncio.sleep(5)
        with contextlib.suppress(ProcessLookupError):  # It is stuck. The servers will end by themselves.
            assert self._master
            self._master.kill()

    async def _start(self) -> asyncio.subprocess.Process:
        # The one pickle of the server: it goes to a child of this process, which trusts its parent anyway.
        descriptor, config = self._listener.fileno(), pickle.dumps(self._config)
        (self._config.scratch / HEARTBEAT).unlink(missing_ok=True)
        self._master = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", f"{__package__}.master_process", str(descriptor)),
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            start_new_session=True,  # Keeps Ctrl-C from it: the router drains first.
        )
        self._tell(b"%d\n%b" % (len(config), config))
        return self._master

    def _tell(self, data: bytes) -> None:
        if self._master and self._master.stdin and not self._master.stdin.is_closing():
            self._master.stdin.write(data)
