"""Which target each of a graph's devices gets."""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from .options import Options
from .runtime.gpu.device import Device
from .runtime.gpu.discovery import device_for
from .targets import Target, cpu_target, gpu_target, triton_obstacle
from .toolchain import Toolchain, current_toolchain, missing_compiler_message


class Devices:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.triton: dict[torch.device, Device] = {}

    def target(self, device: torch.device) -> Target | str:
        """Or why the device's operators are left to ATen."""
        asked = self.options.target
        if device.type == "cpu" and asked != "triton":
            return cpu_target(torch.get_num_threads()) if find_toolchain() else "there is no C++ compiler"
        if device.type not in ("cpu", "cuda") or asked == "cpp":
            return f"it involves a tensor on {device}"
        if reason := triton_obstacle(device):
            if asked:
                raise RuntimeError(f"The kiln target 'triton' cannot run on {device}: {reason}.")
            _warn_once(f"torchkiln leaves the operators on {device} to ATen: {reason}.")
            return reason
        self.triton[device] = device_for(device)
        return gpu_target(self.triton[device].processors)


def places_of(inputs: Iterable[Any]) -> list[torch.device]:
    return sorted({each.device for each in inputs if isinstance(each, torch.Tensor)}, key=str) or [torch.device("cpu")]


def find_toolchain() -> Toolchain | None:
    toolchain = current_toolchain()
    if toolchain is None:
        _warn_once(missing_compiler_message())
    return toolchain


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
