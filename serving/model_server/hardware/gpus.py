"""NVIDIA's GPUs as NVML shows them. It only reads, and needs no torch.

NVML numbers cards by their bus, and CUDA by default puts the fastest first. So a GPU goes by its UUID, which both take.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import pynvml

_LOST = "lost-"  # And NVML's index, for a card that has no UUID to tell.
_CUDA_SECONDS = 60
# These say what we may ask, as under MIG, in a container or of an old driver. They say nothing of the card's health.
_UNANSWERED = pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission, pynvml.NVMLError_FunctionNotFound


class Gpu(NamedTuple):
    id: str  # As CUDA_VISIBLE_DEVICES names it.
    name: str
    memory: int


def read_gpus() -> tuple[Gpu, ...]:
    """Those that this process may use. Lost ones come last, since CUDA ignores what follows an id that it lacks."""
    try:
        with _session():
            gpus = [gpu for index in range(pynvml.nvmlDeviceGetCount()) if (gpu := _card(index))]
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            if visible is None or any(each.strip().isdecimal() for each in visible.split(",")):
                gpus = _in_cudas_order(gpus)
            if visible is not None:
                gpus = list(_named(visible, gpus))
            return tuple(sorted(map(_first_mig_instance, gpus), key=lambda gpu: gpu.id.startswith(_LOST)))
    except pynvml.NVMLError:  # There is no driver.
        return ()


def visible_devices(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The environment in which `cuda:k` is `gpus[k]`."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in gpus)}


def gpu_fault(gpu_id: str) -> str | None:
    try:
        with contextlib.suppress(*_UNANSWERED), _session():
            handle = _handle(gpu_id)
            _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
            kind, span = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
            if count := pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, span):
                return f"NVML counts {count} uncorrected memory errors"
    except pynvml.NVMLError as error:
        return f"NVML says: {error}"
    return None


def is_exclusive(gpu_id: str) -> bool:
    """Whether only one process at a time may compute on it."""
    with contextlib.suppress(pynvml.NVMLError), _session():
        return pynvml.nvmlDeviceGetComputeMode(_handle(gpu_id)) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return False


@contextlib.contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.suppress(*_UNANSWERED):
        return query(*arguments)
    return None


def _handle(gpu_id: str) -> Any:
    if (index := gpu_id.removeprefix(_LOST)).isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(index))
    return pynvml.nvmlDeviceGetHandleByUUID(gpu_id)


def _card(index: int) -> Gpu | None:
    """None if this process may not open it, as when a cgroup keeps it for another job. CUDA then skips it too."""
    try:
        return _describe(pynvml.nvmlDeviceGetHandleByIndex(index), str(index))
    except pynvml.NVMLError_NoPermission:
        return None
    except pynvml.NVMLError:
        return Gpu(f"{_LOST}{index}", "unknown GPU", 0)


def _describe(handle: Any, known_as: str) -> Gpu:
    uuid, name = _ask(pynvml.nvmlDeviceGetUUID, handle), _ask(pynvml.nvmlDeviceGetName, handle)
    # A GPU that shares the host's memory reports none of its own.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle) or psutil.virtual_memory()
    return Gpu(uuid or known_as, name or "unknown GPU", memory.total)


def _in_cudas_order(gpus: list[Gpu]) -> list[Gpu]:
    """Cards of one kind are in the same order for both. Otherwise only CUDA can tell, and it needs its own process."""
    if len({gpu.name for gpu in gpus}) < 2:
        return gpus
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-P", "-m", f"{__package__}.cuda_order"]
    try:
        order = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_CUDA_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return gpus
    return sorted(gpus, key=lambda gpu: (gpu.id not in order, order.find(gpu.id)))


def _named(visible: str, gpus: list[Gpu]) -> Iterator[Gpu]:
    """As CUDA reads the variable: a UUID may be cut short, and the first name that fits nothing ends the list."""
    for name in dict.fromkeys(each.strip() for each in visible.split(",")):
        if name.startswith("MIG-"):
            found = [_mig_instance(name)]
        elif name.isdecimal():
            found = gpus[int(name) :][:1]
        else:
            found = [gpu for gpu in gpus if name.startswith(("GPU-", _LOST)) and gpu.id.startswith(name)]
        if len(found) != 1:
            return
        yield found[0]


def _mig_instance(name: str) -> Gpu:
    try:
        return _describe(_handle(name), name)
    except pynvml.NVMLError:  # CUDA may know it all the same. If not, its check will say so.
        return Gpu(name, "unknown GPU", psutil.virtual_memory().total)


def _first_mig_instance(gpu: Gpu) -> Gpu:
    """A card that is divided cannot be used whole. CUDA gives a process its first instance."""
    with contextlib.suppress(pynvml.NVMLError):
        handle = _handle(gpu.id)
        if not gpu.id.startswith("MIG-") and pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with contextlib.suppress(pynvml.NVMLError_NotFound):  # An empty place.
                    return _describe(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index), gpu.id)
    return gpu
