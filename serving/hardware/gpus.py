"""NVIDIA's GPUs as NVML shows them. It only reads, and needs no torch."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml


class Gpu(NamedTuple):
    id: str  # As CUDA_VISIBLE_DEVICES names it.
    name: str
    memory: int


def read_gpus() -> tuple[Gpu, ...]:
    """Those that this process may use. One that NVML cannot open keeps its place, so the others keep their numbers."""
    try:
        with _session():
            ids = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
            if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
                named = [each.strip() for each in visible.split(",")]
                ids = [each for each in named if each in ids or each.startswith(("GPU-", "MIG-"))]
            return tuple(map(_describe, ids))
    except pynvml.NVMLError:  # There is no driver.
        return ()


def gpu_fault(gpu_id: str) -> str | None:
    try:
        with _session():
            handle = _handle(gpu_id)
            pynvml.nvmlDeviceGetMemoryInfo(handle)
            with contextlib.suppress(pynvml.NVMLError_NotSupported):  # Consumer cards have no ECC.
                kind, span = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
                if count := pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, span):
                    return f"NVML counts {count} uncorrected memory errors"
    except pynvml.NVMLError as error:
        return f"NVML says: {error}"
    return None


@contextlib.contextmanager
def _session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _handle(gpu_id: str) -> Any:
    if gpu_id.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(gpu_id))
    return pynvml.nvmlDeviceGetHandleByUUID(gpu_id)


def _describe(gpu_id: str) -> Gpu:
    try:
        handle = _handle(gpu_id)
        return Gpu(gpu_id, pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).total)
    except pynvml.NVMLError:
        return Gpu(gpu_id, "unknown GPU", 0)
