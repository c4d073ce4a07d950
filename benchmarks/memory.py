"""The memory that a steady-state call needs beyond the weights and the inputs, from the kernel's page tables (Linux).

An allocator's statistics would miss arenas and scratch that come from mmap or malloc. The growth of the resident set
would miss them too, since they are there before the call, and its absolute size is mostly what compilation left behind.
So two parts are added:

- held: private anonymous pages that the call touched and that are still resident after it (arenas, scratch, packed
  weights, accumulated gradients, the interpreter's own pages), from the referenced bits, cleared before the call;
- transient: how far the resident set's high-water mark during the call lay above its size after the call.

The same measurement of an empty call is subtracted. The kernel keeps the high-water mark to within a few hundred KiB,
and the scattered Python objects that a call reads count as whole pages: a MiB or two, more behind Dynamo.
"""

import ctypes
import gc
import itertools
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

# For the measured process: glibc then returns freed tensors to the kernel at once, so resident means in use.
ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TRIM_THRESHOLD_": "16384", "MALLOC_TOP_PAD_": "0"}
RESOLUTION_BYTES = 512 << 10

_CLEAR_REFS = Path("/proc/self/clear_refs")
_PR_SET_THP_DISABLE = 41


def can_measure() -> bool:
    return _CLEAR_REFS.exists()


def use_small_pages() -> None:
    """One touched byte of a huge page would count as 2 MiB."""
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)


def exempt(model: nn.Module, args: Iterable[Tensor]) -> None:
    """Moves the weights and the inputs to shared mappings, which are not counted."""
    for tensor in itertools.chain(model.parameters(), model.buffers(), args):
        if size := tensor.untyped_storage().nbytes():
            storage = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8).untyped_storage()
            storage.copy_(tensor.untyped_storage())
            moved = tensor.new_empty(0)
            tensor.data = moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def peak_bytes(step: Callable[[], object]) -> int:
    for _ in range(3):
        step()
    gc.collect()
    gc.disable()  # A collection touches every object in the process.
    try:
        return max(0, sorted(_measure_call(step) - _measure_call(lambda: None) for _ in range(3))[1])
    finally:
        gc.enable()


def _measure_call(step: Callable[[], object]) -> int:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    _CLEAR_REFS.write_text("5")  # The high-water mark.
    _CLEAR_REFS.write_text("1")  # The referenced bits.
    step()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    transient = int(status["VmHWM"].split()[0]) - int(status["VmRSS"].split()[0])
    with open("/proc/self/smaps") as lines:
        return (transient + referenced_anonymous_kib(lines)) << 10


def referenced_anonymous_kib(smaps: Iterable[str]) -> int:
    total, anonymous = 0, False
    for line in smaps:
        words = line.split()
        if not words[0].endswith(":"):  # A mapping's first line: addresses, permissions, offset, device, inode, name.
            anonymous = words[4] == "0" and words[1].endswith("p")
        elif words[0] == "Referenced:" and anonymous:
            total += int(words[1])
    return total
