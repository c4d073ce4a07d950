"""Memory for intermediates. A running call has an arena to itself; idle ones are shared by all programs."""

import contextlib
import ctypes
import itertools
import mmap
import sys
import weakref
from collections.abc import Sequence

import torch

from ..torch_compat import empty_strided_cpu

ALIGNMENT = 64
_HUGE_PAGE = 2 * 1024 * 1024
_HUGE_FROM = 4 * _HUGE_PAGE  # Below this, rounding up to a whole huge page would waste too much.

MAPPED_AFRESH = 32 << 20  # From this size, glibc takes each block from the system, and every page of it faults.


class Arena:
    __slots__ = ("address", "memory", "size", "start")

    def __init__(self, size: int) -> None:
        self.size = size
        try:
            self.memory = mmap.mmap(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Cannot allocate {size:,} bytes for a compiled graph.") from error
        mapped = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self.start = -mapped % _HUGE_PAGE
        self.address = mapped + self.start
        if size >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
                self.memory.madvise(mmap.MADV_HUGEPAGE, self.start, size - size % _HUGE_PAGE)


# Popping and appending are atomic, so threads need no lock. Keeping arenas spares each call its page faults.
_idle: list[Arena] = []
release = _idle.append
drop_idle = _idle.clear


def acquire(size: int) -> Arena:
    try:
        arena = _idle.pop()
    except IndexError:
        return Arena(size)
    if arena.size >= size:
        return arena
    roomy = max(size, arena.size * 3 // 2)  # Sizes that creep up, as in decoding, then seldom need a new one.
    del arena
    return Arena(roomy)


def allocate_large(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor like any other, which faults once for each huge page where the system grants those."""
    tensor: torch.Tensor = empty_strided_cpu(shape, strides, dtype)
    if (size := tensor.untyped_storage().nbytes()) >= MAPPED_AFRESH and sys.platform == "linux":
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size - skipped - _HUGE_PAGE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def span_of(tensor: torch.Tensor) -> int:
    """The elements from its first to its last."""
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))


def lasting_tensors(likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Empty, and laid out like these. Those not on a GPU share huge pages, from which weights stream in faster."""
    sizes = [span_of(like) * like.itemsize * (like.is_cpu or like.is_meta) for like in likes]
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    block = Arena(starts[-1]) if starts[-1] else None
    return [
        _part_of(block, start, like)
        if block and size
        else torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device="cpu" if like.is_meta else like.device
        )
        for like, start, size in zip(likes, starts, sizes)
    ]


def _part_of(block: Arena, start: int, like: torch.Tensor) -> torch.Tensor:
    """Its whole pages go back to the system when it dies, though its neighbours keep the block mapped."""
    flat = torch.frombuffer(block.memory, dtype=like.dtype, count=span_of(like), offset=block.start + start)
    first = block.start + start + -start % mmap.PAGESIZE
    if (pages := (block.start + start + flat.nbytes - first) // mmap.PAGESIZE) > 0 and hasattr(mmap, "MADV_DONTNEED"):
        advice = mmap.MADV_DONTNEED, first, pages * mmap.PAGESIZE
        weakref.finalize(flat.untyped_storage(), block.memory.madvise, *advice).atexit = False
    return flat.as_strided(like.shape, like.stride())
