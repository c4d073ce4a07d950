"""The computing that a call leaves to ATen, as torch.profiler sees it."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

# These allocate or relabel memory, though their schemas do not mark them as views.
_BOOKKEEPING = {"_unsafe_view", "unsafe_split", "unsafe_chunk", "unsafe_split_with_sizes"}
_BOOKKEEPING |= {"set_", "resize_", "as_strided_", "detach_", "result_type", "is_nonzero"}
_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def computing_operators(step: Callable[[], object]) -> dict[str, int]:
    """Calls by operator, most frequent first. What one operator calls in turn is not counted again."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    names = Counter(event.name for event in profiler.events() if computes(event.name) and not _is_nested(event))
    return dict(names.most_common())


def share_outside_aten(step: Callable[[], object]) -> float:
    """Of one call's time. Under a compiler, that is generated code and the little Python around it."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        started = time.perf_counter()
        step()
        seconds = time.perf_counter() - started
    events = (event for event in profiler.events() if computes(event.name) and not _is_nested(event))
    return 1 - sum(event.cpu_time_total for event in events) / 1e6 / seconds


def computes(event_name: str) -> bool:
    namespace, _, name = event_name.partition("::")
    if namespace != "aten" or name in _BOOKKEEPING | _ALLOCATORS:
        return False
    # Where an operator that may be a view (reshape, to) has to copy, the copy is an event of its own.
    packet = getattr(torch.ops.aten, name, None)
    return packet is None or not any(getattr(packet, overload).is_view for overload in packet.overloads())


def _is_nested(event: Any) -> bool:
    while event := event.cpu_parent:
        # Autograd adds into .grad outside any compiled graph, for every contestant alike.
        if computes(event.name) or "AccumulateGrad" in event.name:
            return True
    return False
