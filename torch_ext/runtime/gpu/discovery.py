"""Finds the device that runs Triton for a tensor's device."""

import importlib.util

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
    return None


def device_for(device: torch.device) -> Device:
    if device.type == "cuda":
        from .cuda import cuda_device

        return cuda_device(device.index)
    from .interpreter import Interpreter

    return Interpreter()
