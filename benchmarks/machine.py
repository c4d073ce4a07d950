"""What the figures were measured on."""

import contextlib
import platform
from importlib import metadata

import torch

from torchkiln.torch_ext.toolchain import current_isa, find_compiler


def describe_machine() -> dict[str, str]:
    compiler = find_compiler()
    facts = {
        "CPU": _cpu_name(),
        "ISA": current_isa().name,
        "threads": str(torch.get_num_threads()),
        "compiler": compiler.version if compiler else "none",
        "Python": platform.python_version(),
    }
    for package in ("torch", "torchkiln", "transformers", "timm"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts


def _cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
        if {"model name", "cpu family", "model"} <= fields.keys():
            # A virtual machine may give only the brand.
            return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()
