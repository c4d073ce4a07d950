"""CUDA streams that nobody else uses.

`torch.cuda.Stream()` deals out the same 32 in turn. Another user's work on one of ours would be drawn into a capture.
"""

import ctypes
import functools
import sys
import weakref
from collections import defaultdict
from typing import Any

import torch

_NON_BLOCKING = 1  # It does not wait for the default stream.
_idle: dict[int, list[torch.cuda.Stream]] = defaultdict(list)  # By device. The allocator may still know them.


class PrivateStream:
    """Its stream goes to the next owner when this dies."""

    def __init__(self, index: int) -> None:
        try:
            self.stream = _idle[index].pop()
        except IndexError:
            self.stream = torch.cuda.ExternalStream(_create(index), index)
        weakref.finalize(self, _idle[index].append, self.stream)


def _create(index: int) -> int:
    device, context, stream = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuCtxPushCurrent_v2", context)
    try:
        _call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(context))
    return stream.value or 0


def _call(name: str, *arguments: Any) -> None:
    if status := _driver()[name](*arguments):
        raise RuntimeError(f"The CUDA driver's {name} failed with status {status}.")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
