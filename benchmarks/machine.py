"""What the figures were measured on."""

import contextlib
import platform
from importlib import metadata

import torch

from torchkiln.torch_ext.targets import cpu_name
from torchkiln.torch_ext.toolchain import current_isa, find_compiler


def describe_machine() -> dict[str, str]:
    compiler = find_compiler()
    facts = {
        "CPU": cpu_name(),
        "ISA": current_isa().name,
        "threads": str(torch.get_num_threads()),
        "compiler": compiler.version if compiler else "none",
        "Python": platform.python_version(),
    }
    if torch.cuda.is_available():
        facts["GPU"] = torch.cuda.get_device_name()
    for package in ("torch", "torchkiln", "transformers", "timm"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[package] = metadata.version(package)
    return facts
