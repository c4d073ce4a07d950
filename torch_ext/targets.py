"""What lowering and planning need to know of the processor that they work for. Costs are in the unit of units.py."""

from dataclasses import dataclass

from .units import LAUNCH, WORTH_THREADS

_PROGRAMS_TO_A_PROCESSOR = 4  # A GPU needs several on each, to hide the latency of memory.


@dataclass(frozen=True)
class Target:
    is_gpu: bool
    workers: int  # Threads, or Triton programs that run at once.
    launch: int  # What one more kernel costs, as work of one worker.
    worth_sharing: int  # Less work than this is left to one worker.
    fuses_products: bool  # Matrix products are our own, and so can have an epilogue.


def cpu_target(threads: int) -> Target:
    return Target(False, threads, LAUNCH, WORTH_THREADS, fuses_products=True)


def gpu_target(processors: int, fuses_products: bool) -> Target:
    """A launch takes a few microseconds, in which one program moves some 25 KB."""
    return Target(True, processors * _PROGRAMS_TO_A_PROCESSOR, 25_000, 0, fuses_products)
