"""Finds the device that runs Triton for a tensor's device."""

import torch

from .device import Device


def device_for(device: torch.device) -> Device:
    if device.type == "cuda":
        from .cuda import cuda_device

        return cuda_device(device.index)
    from .interpreter import Interpreter

    return Interpreter()
