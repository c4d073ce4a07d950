"""The instruction sets that kernels are built for, and the choice among them."""

import functools
import itertools
import os
import platform
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .errors import SettingError


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    flags: tuple[str, ...]


# Best first. Features are spelled out because a cache may be shared by machines on which -march=native differs.
ISAS = {
    isa.name: isa
    for isa in (
        Isa("avx512", 64, ("-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma", "-mf16c")),
        Isa("avx2", 32, ("-mavx2", "-mfma", "-mf16c")),
        Isa("neon", 16, ()),
        Isa("generic", 16, ("-DKILN_GENERIC",)),
    )
}
_HALF_PRODUCTS = {"bfloat16": {"avx512_bf16", "amx_bf16"}, "float16": {"avx512_fp16", "amx_fp16"}}


def current_isa() -> Isa:
    """The best instruction set that this CPU runs and KILN_ISA allows."""
    return choose_isa(supported_isas(), os.environ.get("KILN_ISA", ""))


def choose_isa(supported: Sequence[Isa], cap: str) -> Isa:
    names = list(ISAS)
    name = "".join(cap.split()).lower() or names[0]
    if name not in ISAS:
        raise SettingError(f"KILN_ISA is {cap!r}; the known values are {', '.join(names)}")
    allowed = names[names.index(name) :]
    return next(isa for isa in supported if isa.name in allowed)


@functools.cache
def supported_isas() -> tuple[Isa, ...]:
    """The instruction sets that this CPU runs, best first."""
    return isas_for(platform.machine(), _cpu_features())


def isas_for(machine: str, features: Collection[str]) -> tuple[Isa, ...]:
    if machine.lower() in ("aarch64", "arm64"):
        return ISAS["neon"], ISAS["generic"]
    # The compiler's x86 flags and the kernel's feature names are the same words.
    x86 = [isa for isa in (ISAS["avx512"], ISAS["avx2"]) if all(f.removeprefix("-m") in features for f in isa.flags)]
    return *x86, ISAS["generic"]


def multiplies_natively(dtype: str) -> bool:
    """Whether this CPU has instructions, which ATen uses, that multiply matrices of this half-precision type."""
    return not _HALF_PRODUCTS.get(dtype, set()).isdisjoint(_cpu_features())


def cpu_name() -> str:
    facts = _cpu_facts()
    if {"model name", "cpu family", "model"} <= facts.keys():  # A virtual machine may give only the brand.
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return f"{platform.processor() or platform.machine()} {facts.get('CPU part', '')}".strip()


def _cpu_features() -> list[str]:
    return _cpu_facts().get("flags", "").split()


@functools.cache
def _cpu_facts() -> dict[str, str]:
    try:
        with open("/proc/cpuinfo") as lines:
            first = itertools.takewhile(str.strip, lines)
            return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first)}
    except OSError:
        return {}
