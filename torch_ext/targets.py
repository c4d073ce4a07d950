"""What this CPU can do, and what the stages need to know of the processor that they compile for.

No other file reads a CPU's features or a GPU's capability: the stages ask a `Target`. Costs are in units.py's unit.
"""

import ctypes
import enum
import functools
import importlib.util
import itertools
import os
import platform
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from .units import LAUNCH, WORTH_THREADS

if TYPE_CHECKING:
    import torch

_LEAST_CAPABILITY = (8, 0)
_PROGRAMS_TO_A_PROCESSOR = 4  # A GPU needs several on each, to hide the latency of memory.
_LINUX_NAMES = {"fma3": "fma", "dot": "asimddp", **{f"avx512_{x}": f"avx512{x}" for x in ("f", "vl", "bw", "dq")}}
# AVX-512 FP16 is left out: it sums in 16 bits, so no library multiplies matrices with it.
_HALF_PRODUCTS = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"amx_fp16"}}


@dataclass(frozen=True)
class Target:
    language: Literal["cpp", "triton"]
    workers: int  # Threads, or Triton programs that run at once.
    launch: int  # What one more kernel costs, as work of one worker.
    worth_sharing: int  # Less work than this is left to one worker.
    runs_blocks: bool = False  # A kernel works on blocks of points in no order, and not in loops over vectors.
    has_libraries: bool = False  # cuBLAS, cuDNN and torch's fused attention compete for the contractions.
    has_streams: bool = False  # Kernels are queued, and the host does not wait for them.
    packs_weights: bool = False  # It has microkernels for the panels of weights/formats.py.
    widens_halves: bool = False  # It computes in float32, so rounding an intermediate to 16 bits only costs time.
    half_products: frozenset[str] = frozenset()  # The 16-bit types that it has instructions to multiply.
    has_tiles: bool = False  # With AMX, bfloat16 products are several times faster than any in float32.


def cpu_target(threads: int) -> Target:
    halves = frozenset(name for name, needed in _HALF_PRODUCTS.items() if needed & cpu_features())
    has_tiles = "bfloat16" in halves and "amx_bf16" in cpu_features()
    traits = {"packs_weights": True, "widens_halves": True, "has_tiles": has_tiles}
    return Target("cpp", threads, LAUNCH, WORTH_THREADS, half_products=halves, **traits)


def gpu_target(processors: int) -> Target:
    """A launch takes a few microseconds, in which one program moves some 25 KB."""
    workers = processors * _PROGRAMS_TO_A_PROCESSOR
    return Target("triton", workers, 25_000, 0, runs_blocks=True, has_libraries=True, has_streams=True)


def triton_obstacle(device: "torch.device") -> str | None:
    """Why Triton cannot run there, if it cannot."""
    import torch

    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.version.hip:
        return "kernels are generated for NVIDIA's GPUs only"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        return "kernels are generated for GPUs from Ampere (sm_80) on"
    return None


class Extensions(enum.IntFlag):
    """Instructions that a GEMM routine chooses between when it runs. Its instructions.h has the same bits."""

    BYTE_DOTS = 1
    BFLOAT16_DOTS = 2
    VEX_BYTE_DOTS = 4
    BYTE_TILES = 8
    BFLOAT16_TILES = 16
    BYTE_MATRICES = 32


_EXTENSIONS = {
    **dict.fromkeys(("avx512_vnni", "asimddp"), Extensions.BYTE_DOTS),
    **dict.fromkeys(("avx512_bf16", "bf16"), Extensions.BFLOAT16_DOTS),
    "avx_vnni": Extensions.VEX_BYTE_DOTS,
    "amx_int8": Extensions.BYTE_TILES,
    "amx_bf16": Extensions.BFLOAT16_TILES,
    "i8mm": Extensions.BYTE_MATRICES,
}


def extensions() -> Extensions:
    """Those that this process may use."""
    features = (name for name in cpu_features() & _EXTENSIONS.keys() if "amx" not in name or not tile_refusal())
    return Extensions(sum({_EXTENSIONS[name] for name in features}))


@functools.cache
def tile_refusal() -> str | None:
    """Why this process may not use the CPU's AMX tiles. Linux ends one that touches them without having asked."""
    if sys.platform != "linux" or "amx_tile" not in cpu_features():
        return None
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    if ctypes.CDLL(None, use_errno=True).syscall(arch_prctl, request_permission, tile_data) == 0:
        return None
    return f"Linux refuses this process the AMX tiles: {os.strerror(ctypes.get_errno())}"


def cpu_name() -> str:
    facts = _cpu_facts()
    if {"model name", "cpu family", "model"} <= facts.keys():  # A virtual machine may give only the brand.
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return f"{platform.processor() or platform.machine()} {facts.get('CPU part', '')}".strip()


@functools.cache
def cpu_features() -> frozenset[str]:
    """By Linux's names."""
    if facts := _cpu_facts():
        return frozenset(facts.get("flags", facts.get("Features", "")).split())
    import torch  # Only here, so that on Linux the toolchain starts without it.

    found = {_LINUX_NAMES.get(name, name) for name, value in torch.cpu.get_capabilities().items() if value is True}
    # With bf16, live weights go to ATen, whose macOS builds have no library for those instructions.
    return frozenset(found - {"bf16"} if sys.platform == "darwin" else found)


@functools.cache
def _cpu_facts() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo") as lines:
            first = itertools.takewhile(str.strip, lines)
            return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first)}
    except OSError:
        return {}
