"""Memory for intermediates. A running call has an arena to itself; idle ones are shared by all programs."""

import contextlib
import ctypes
import mmap

_HUGE_PAGE = 2 * 1024 * 1024
_HUGE_FROM = 4 * _HUGE_PAGE  # Below this, rounding up to a whole huge page would waste too much.


class Arena:
    __slots__ = ("_memory", "address", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        try:
            self._memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Cannot allocate {size:,} bytes for a compiled graph's intermediates.") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.address = start + -start % _HUGE_PAGE
        if size >= _HUGE_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # A kernel without huge pages refuses the advice.
                self._memory.madvise(mmap.MADV_HUGEPAGE, self.address - start, size - size % _HUGE_PAGE)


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
