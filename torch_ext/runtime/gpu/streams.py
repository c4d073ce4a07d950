"""CUDA streams that nobody else uses.

`torch.cuda.Stream()` deals out the same 32 in turn. Another user's work on one of ours would be drawn into a capture.
"""

import ctypes
import weakref
from collections import defaultdict

import torch

from .driver import call, primary_context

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
    stream = ctypes.c_void_p()
    call("cuCtxPushCurrent_v2", primary_context(index))
    try:
        call("cuStreamCreate", ctypes.byref(stream), _NON_BLOCKING)
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
    return stream.value or 0
