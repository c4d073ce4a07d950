"""A CUDA device: its streams, its kernels and its graphs."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import triton

from ...system import without_collection
from ...torch_compat import (
    clear_cublas_workspaces,
    empty_strided_cuda,
    enter_cuda_device,
    leave_cuda_device,
    raw_cuda_stream,
    spin_cuda,
    stop_allocating_to_pool,
)
from . import driver
from .binaries import Builder, starts_early
from .device import NoRoom, Start
from .records import Function, Variant
from .streams import PrivateStream

_LAP_SECONDS, _MAX_CALLS, _LAPS = 3e-4, 8, 3
_HEAD_START = 200_000  # The cycles for which the device spins for each call of a lap, so that the host stays ahead.


class _Queue:
    __slots__ = ("_device", "_now", "_previous", "_streams", "fault", "handle")

    def __init__(self, device: "Cuda") -> None:
        self._device, self.fault = device, 0
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._now = 0

    def __enter__(self) -> Self:
        self._previous = enter_cuda_device(self._device.index)
        self.handle = self._device.handle()
        self.handle.stream = raw_cuda_stream(self._device.index)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._now:
            self.switch(0)
        leave_cuda_device(self._previous)

    def _stream(self) -> torch.cuda.Stream:
        if not self._streams:
            self._streams[0] = torch.cuda.current_stream(self._device.index)
        return self._streams[self._now]

    def switch(self, stream: int) -> None:
        self._stream()
        if stream not in self._streams:
            self._streams[stream] = self._device.side_stream(stream)
        self._now = stream
        torch.cuda.set_stream(self._stream())  # For cuBLAS.
        self.handle.stream = self._stream().cuda_stream

    def record(self) -> torch.cuda.Event:
        event: torch.cuda.Event = self._stream().record_event()
        return event

    def wait(self, event: torch.cuda.Event) -> None:
        self._stream().wait_event(event)


class Cuda:
    max_programs: int | None = None
    allocate = staticmethod(empty_strided_cuda)

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index, self.processors = index, properties.multi_processor_count
        self.capability = 10 * properties.major + properties.minor
        self.identity = f"{properties.name}, {self.processors} processors, Triton {triton.__version__}"
        self._builder = Builder(self.capability)
        self._shared_bytes: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._loaded: dict[tuple[str, Variant], Any] = {}
        self._of_thread = threading.local()  # A stream that one thread captures must get no work from another.
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._last_replay: torch.cuda.Stream | None = None
        self.replaying = threading.RLock()

    def queue(self) -> _Queue:
        return _Queue(self)

    def handle(self) -> driver.Handle:
        """The calling thread's. The device is current, but a thread that has run nothing yet has no context."""
        handle: driver.Handle | None = getattr(self._of_thread, "handle", None)
        if handle is None:
            driver.call("cuCtxSetCurrent", driver.primary_context(self.index))
            handle = self._of_thread.handle = driver.Handle()
        return handle

    def side_stream(self, number: int) -> torch.cuda.Stream:
        streams: dict[int, PrivateStream] = vars(self._of_thread).setdefault("streams", {})
        if number not in streams:
            streams[number] = PrivateStream(self.index)
        return streams[number].stream

    def prepare(self, function: Function, variant: Variant) -> None:
        self._builder.start(function, variant)

    def load(self, function: Function, variant: Variant, programs: int) -> Start:
        kernel, key = self._builder.start(function, variant)(), (function.name, variant)
        if key not in self._loaded:
            self._loaded[key] = driver.load_kernel(kernel, self._shared_bytes)
        arguments = len(function.pointers) + len(function.hints), function.floats
        return driver.starter(self._loaded[key], kernel.metadata, programs, *arguments, starts_early(self.capability))

    def can_time(self) -> bool:
        return not self.is_capturing()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], None], mode: str) -> float:
        """Host and device work side by side, so the slower of them counts most. In a replay the host does nothing."""
        try:
            run()
        except NoRoom:
            return math.inf
        calls = min(math.ceil(_LAP_SECONDS / _lap(run, 1)[0]), _MAX_CALLS)
        device, host = map(min, zip(*(_lap(run, calls) for _ in range(_LAPS))))
        return device if mode == "reduce-overhead" else math.hypot(device, host)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def capture(self, run: Callable[[], Any], shares_memory: bool) -> tuple[Callable[[], None], Any]:
        """What replays the work of `run`, and what `run` returned. Nothing runs yet.

        Where graphs share memory, each overwrites the others' results. So those are copied out under `replaying`.
        """
        with torch.cuda.device(self.index):
            self._start_cublas()
            self.synchronize()
            torch.cuda.empty_cache()  # A graph's pool cannot borrow from the cache, and a capture cannot free it.
            neighbour = next(iter(self._graphs), None)  # Held, since the memory goes with its last graph.
            pool = neighbour.pool() if neighbour and shares_memory else torch.cuda.graph_pool_handle()
            with without_collection(), _own_cublas_workspaces():  # A capture does not survive another graph's end.
                try:
                    graph, results = self._record(run, pool)
                except RuntimeError:
                    self._recover(pool)
                    raise
        if shares_memory:
            self._graphs.add(graph)
        return graph.replay, results

    @functools.cached_property
    def _capturing(self) -> PrivateStream:
        """One for all threads, since the allocator reuses a block only on the stream that freed it."""
        return PrivateStream(self.index)

    def _record(self, run: Callable[[], Any], pool: Any) -> tuple[torch.cuda.CUDAGraph, Any]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capturing.stream):
            with torch.inference_mode(False):  # The generator makes tensors here that every later graph writes.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                return graph, run()
            finally:
                graph.capture_end()

    def _recover(self, pool: Any) -> None:
        """Torch may leave the allocator and the generator capturing. A capture that ends resets the latter."""
        with contextlib.suppress(RuntimeError):  # It has stopped by itself.
            stop_allocating_to_pool(self.index, pool)
        self._record(lambda: torch.zeros(1, device=torch.device("cuda", self.index)), torch.cuda.graph_pool_handle())

    def current_stream(self) -> int:
        return int(raw_cuda_stream(self.index))

    def follow_last_replay(self) -> None:
        last = self._last_replay
        if last is None or last.cuda_stream != self.current_stream():
            stream = self._last_replay = torch.cuda.current_stream(self.index)
            if last is not None:
                stream.wait_stream(last)

    def _start_cublas(self) -> None:
        """It cannot make its handles during a capture."""
        square = torch.zeros(16, 16, device=torch.device("cuda", self.index))
        torch.addmm(square[0], square, square @ square)


def _lap(run: Callable[[], None], calls: int) -> tuple[float, float]:
    """The seconds of one call on the device, and on the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    spin_cuda(calls * _HEAD_START)
    start.record()
    started = time.perf_counter()
    for _ in range(calls):
        run()
    on_host = time.perf_counter() - started
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / calls, on_host / calls


@contextlib.contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """They must lie in the graph's memory: torch frees the others when a graph is dropped, or Inductor captures."""
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()


cuda_device = functools.cache(Cuda)
