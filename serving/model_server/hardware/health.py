"""Checks each device from time to time, and calls the operator's repair for one that fails."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence

from ...transport.records import Device, HardwareChecks
from .topology import Topology, cpu_name

log = logging.getLogger("torchkiln.serve")

_CHECK_SECONDS = 120
_REPAIR_SECONDS = 3600
_VACATE_SECONDS = 120  # Then the repair goes ahead, though a model's last instance is still there.
_NICENESS = 10  # Requests go first, yet a check on busy cores still ends in time.
_SELF_TEST = sys.executable, "-P", "-m", f"{__package__}.self_test"


class HealthWatch:
    def __init__(self, server: str, topology: Topology, label: str | None) -> None:
        """A label sets apart hardware that goes by the same name."""
        self._server, self._topology, suffix = server, topology, f" [{label}]" if label else ""
        gpus = (Device(index, gpu.name + suffix, gpu.memory) for index, gpu in enumerate(topology.gpus))
        self.devices = [Device(None, cpu_name() + suffix), *gpus]

    async def run(self, checks: HardwareChecks, is_in_use: Callable[[Device], bool]) -> None:
        self._checks = checks
        await asyncio.gather(*(self._watch(place, is_in_use) for place in range(len(self.devices))))

    async def _watch(self, place: int, is_in_use: Callable[[Device], bool]) -> None:
        """It takes two checks in a row to change a verdict, either way."""
        disagreements = 0
        while True:
            device = self.devices[place]
            fault = await self._check(device)
            disagreements = disagreements + 1 if bool(fault) != bool(device.fault) else 0
            if disagreements == 2:
                self.devices[place], disagreements = device._replace(fault=fault), 0
                log.warning("%s of %s %s.", device.name, self._server, f"is out: {fault}" if fault else "is back")
                if fault and self._checks.repair_command:
                    await self._repair(self.devices[place], is_in_use)
            if not (disagreements and fault):  # A first failure is looked at again at once.
                await asyncio.sleep(self._checks.seconds)

    async def _check(self, device: Device) -> str | None:
        gpu_ids = [] if device.gpu is None else [self._topology.gpus[device.gpu].id]
        fault = await self._run([*_SELF_TEST, *gpu_ids], device, _CHECK_SECONDS)
        if not fault and self._checks.check_command:
            return await self._run(self._checks.check_command, device, _CHECK_SECONDS)
        return fault

    async def _repair(self, device: Device, is_in_use: Callable[[Device], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_VACATE_SECONDS):
                while is_in_use(device):
                    await asyncio.sleep(0.1)
        if failure := await self._run(self._checks.repair_command, device, _REPAIR_SECONDS):
            log.error("The repair of %s of %s failed: %s", device.name, self._server, failure)

    async def _run(self, command: Sequence[str], device: Device, seconds: float) -> str | None:
        """The last line that it printed, if it failed."""
        facts = {"KILN_SERVER": self._server, "KILN_DEVICE": device.name, "KILN_FAULT": device.fault or ""}
        facts["KILN_GPU"] = "" if device.gpu is None else self._topology.gpus[device.gpu].id
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | facts,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,  # In a session of its own, Linux would give it a full share however nice it is.
            )
        except OSError as error:
            return f"{command[0]} cannot be run: {error.strerror}"
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _NICENESS)
        try:
            output, _ = await asyncio.wait_for(asyncio.to_thread(process.communicate), seconds)
        except TimeoutError:
            return f"{command[0]} did not end within {seconds} s"
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        last_line = output.decode(errors="replace").strip().rpartition("\n")[2][:500]
        return (last_line or f"{command[0]} exited with status {process.returncode}") if process.returncode else None
