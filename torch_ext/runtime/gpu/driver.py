"""The CUDA driver, called directly. Triton's own launcher needs a C compiler, and takes longer than a small kernel."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from .device import NoRoom, Start

_MAX_ARGUMENTS = 4096
_MAX_DYNAMIC_SHARED_BYTES, _DEFAULT_SHARED_BYTES = 8, 48 * 1024  # An attribute of a function, and its first value.
_EARLY_START = 6  # The launch attribute for programmatic stream serialization.
# A CUlaunchConfig up to its stream, from there on, and then one CUlaunchAttribute.
_CONFIG_HEAD, _CONFIG_TAIL, _ATTRIBUTE = "7I4x", "QI4x", "i4xi60x"
_ARGUMENTS_AT: Final = struct.calcsize(f"={_CONFIG_HEAD}Q{_CONFIG_TAIL}")
_SPARE_POINTERS = "32x"  # Triton appends pointers to scratch memory, which our kernels do not use.


def call(name: str, *arguments: Any) -> None:
    if status := _library()[name](*arguments):
        raise _failure(name, status)


def _failure(name: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p()
    _library().cuGetErrorString(status, ctypes.byref(text))
    return RuntimeError(f"CUDA error: {(text.value or b'unknown').decode()} ({name} returned {status}).")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def primary_context(index: int) -> ctypes.c_void_p:
    """The one that torch works in."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(device), index)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


class Handle:
    """A stream, and the memory in which one thread lays out its launches."""

    __slots__ = ("arguments", "memory", "stream")

    def __init__(self) -> None:
        self.stream = 0
        self.memory = ctypes.create_string_buffer(_ARGUMENTS_AT + 8 * _MAX_ARGUMENTS)
        first = ctypes.addressof(self.memory) + _ARGUMENTS_AT
        self.arguments = np.arange(first, first + 8 * _MAX_ARGUMENTS, 8, dtype="u8").tobytes()  # Their addresses.


_STARTS_EARLY = ctypes.create_string_buffer(struct.pack(f"={_ATTRIBUTE}", _EARLY_START, 1))


def load_kernel(kernel: Any, most_shared_bytes: int) -> ctypes.c_void_p:
    """Loads what Triton has compiled into the current context, for good."""
    shared, module, function = kernel.metadata.shared, ctypes.c_void_p(), ctypes.c_void_p()
    if shared > most_shared_bytes:
        raise NoRoom(f"{kernel.name} needs {shared} bytes of shared memory, and this GPU has {most_shared_bytes}.")
    call("cuModuleLoadData", ctypes.byref(module), kernel.asm["cubin"])
    call("cuModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
    if shared > _DEFAULT_SHARED_BYTES:
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared)
    return function


def starter(function: ctypes.c_void_p, metadata: Any, programs: int, words: int, floats: int, early: bool) -> Start:
    """Each argument gets 8 bytes, and a narrow one is their low half. An `early` kernel awaits the last by itself."""
    head = struct.pack(f"={_CONFIG_HEAD}", programs, 1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared)
    tail = struct.pack(f"={_CONFIG_TAIL}", ctypes.addressof(_STARTS_EARLY), early)
    lay_out = struct.Struct(f"={len(head)}sQ{len(tail)}s{words}q{floats}d{_SPARE_POINTERS}").pack_into
    launch: Callable[..., int] = _library().cuLaunchKernelEx

    def start(handle: Handle, *arguments: float) -> None:
        lay_out(handle.memory, 0, head, handle.stream, tail, *arguments)
        if status := launch(handle.memory, function, handle.arguments, None):
            raise _failure("cuLaunchKernelEx", status)

    return start
