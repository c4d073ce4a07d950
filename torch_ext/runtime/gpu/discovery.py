"""Finds the device that runs Triton for a tensor's device."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from .device import Device

_LEAST_CAPABILITY = (8, 0)


def obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run there, if it cannot."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.version.hip:
        return "kernels are generated for NVIDIA's GPUs only"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        return "kernels are generated for GPUs from Ampere (sm_80) on"
    return launcher_obstacle() if device.type == "cuda" else None


def launcher_obstacle() -> str | None:
    """Triton builds a module of its own with these before it launches anything."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler. Install gcc, or set CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # The first is Debian's own.
    if not (header := Path(sysconfig.get_path("include", scheme), "Python.h")).exists():
        return f"Triton needs {header}. Install Python's headers, as with `apt install python3-dev`"
    return None


def device_for(device: torch.device) -> Device:
    if device.type == "cuda":
        from .cuda import cuda_device

        return cuda_device(device.index)
    from .interpreter import Interpreter

    return Interpreter()
