"""A validation run: what the loaded model takes of this hardware."""

import re
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from ..transport.wire import Measurement

_SECONDS = 0.5  # For each sample, or else this many calls:
_MAX_CALLS = 20


def measure(samples: Sequence[Callable[[], None]], gpu: int | None) -> Measurement:
    started, cpu_started = time.perf_counter(), time.process_time()
    seconds = max(map(_median_seconds, samples), default=None)
    cores = (time.process_time() - cpu_started) / (time.perf_counter() - started) if samples else None
    torch = sys.modules.get("torch")
    gpu_memory = torch.cuda.max_memory_reserved(gpu) if torch and gpu is not None and torch.cuda.is_initialized() else 0
    return Measurement(_peak_bytes(), gpu_memory, cores, seconds)


def _median_seconds(call: Callable[[], None]) -> float:
    times: list[float] = []
    while len(times) < _MAX_CALLS and sum(times) < _SECONDS:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _peak_bytes() -> int:
    """`getrusage` would count the peak of the process that started this one."""
    own, status = psutil.Process(), Path("/proc/self/status")
    peak = status.is_file() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
    children = sum(child.memory_info().rss for child in own.children() if child.is_running())
    return (int(peak[1]) << 10 if peak else own.memory_info().rss) + children
