"""Keeps a master running beside the command's own router."""

import asyncio
import contextlib
import logging
import pickle
import subprocess
import sys

from ..config.server import host_and_port
from ..errors import ServingError, SettingError
from ..network.link import listen
from .fleet import Charter

log = logging.getLogger("torchkiln.serve")

JOURNAL, REFUSAL = "journal", "refusal"  # The master's files in the scratch folder, which lives as long as the command.
STOP = b"s"  # On the master's standard input. A second one cuts its drain short.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30


class Supervisor:
    """It holds the master's port, so that the address outlives each master."""

    def __init__(self, charter: Charter) -> None:
        self._charter = charter
        try:
            self._listener = listen(charter.settings.master_address)
        except OSError as error:
            wanted = host_and_port(*charter.settings.master_address)
            raise SettingError(f"Cannot listen on {wanted}: {error.strerror}. Set master_address.") from None
        self.address = charter.settings.master_address[0], self._listener.getsockname()[1]
        self._master: asyncio.subprocess.Process | None = None

    async def run(self) -> None:
        """Raises if the first master never gets going."""
        loop, scratch, pause = asyncio.get_running_loop(), self._charter.scratch, _FIRST_PAUSE
        while True:
            started, status = loop.time(), await (await self._start()).wait()
            cause = (scratch / REFUSAL).read_text() if (scratch / REFUSAL).exists() else None
            (scratch / REFUSAL).unlink(missing_ok=True)
            if not (scratch / JOURNAL).exists():
                raise ServingError(cause or f"The master ended with status {status} before it was ready.")
            log.warning("The master has ended (%s), and is started again.", cause or f"status {status}")
            pause = _FIRST_PAUSE if loop.time() - started > 2 * pause else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def stop(self, cut_short: asyncio.Event) -> None:
        """Once `run` has been cancelled. Only a master can stop the servers, so one is started if need be."""
        with self._listener:
            if not (self._master and self._master.returncode is None):
                if not (self._charter.scratch / JOURNAL).exists():
                    return
                await self._start()
            assert self._master
            self._tell(STOP)
            impatience = asyncio.create_task(self._insist_after(cut_short))
            await self._master.wait()
            impatience.cancel()

    async def _insist_after(self, cut_short: asyncio.Event) -> None:
        if (self._charter.scratch / JOURNAL).exists():  # Or it has nothing to drain.
            await cut_short.wait()
        self._tell(STOP)
        await asyncio.sleep(5)
        with contextlib.suppress(ProcessLookupError):  # It is stuck. The servers will end by themselves.
            assert self._master
            self._master.kill()

    async def _start(self) -> asyncio.subprocess.Process:
        descriptor, charter = self._listener.fileno(), pickle.dumps(self._charter)
        self._master = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", f"{__package__}.master_process", str(descriptor)),
            stdin=subprocess.PIPE,
            pass_fds=[descriptor],
            start_new_session=True,  # Keeps Ctrl-C from it: the router drains first.
        )
        self._tell(b"%d\n%b" % (len(charter), charter))
        return self._master

    def _tell(self, data: bytes) -> None:
        if self._master and self._master.stdin and not self._master.stdin.is_closing():
            self._master.stdin.write(data)
