"""A CUDA device: its streams, its kernels and its graphs."""

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
import triton
import triton.testing

from ...system import without_collection
from ...torch_compat import (
    clear_cublas_workspaces,
    empty_strided_cuda,
    enter_cuda_device,
    leave_cuda_device,
    raw_cuda_stream,
    stop_allocating_to_pool,
)
from .binaries import Builder, settings_of
from .device import Start
from .records import Function, Variant
from .streams import PrivateStream

_WARM_UP_MS, _TIMED_MS = 1, 5


class _Queue:
    __slots__ = ("_device", "_now", "_previous", "_streams", "fault", "handle")

    def __init__(self, device: "Cuda") -> None:
        self._device, self.fault = device, 0
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._now = 0

    def __enter__(self) -> Self:
        self._previous = enter_cuda_device(self._device.index)
        self.handle = raw_cuda_stream(self._device.index)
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
        self.handle = self._stream().cuda_stream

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
        self._builder = Builder(self.capability)  # Its kernels are loaded on this device alone.
        self._of_thread = threading.local()  # A stream that one thread captures must get no work from another.
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._last_replay: torch.cuda.Stream | None = None
        self.replaying = threading.RLock()

    def queue(self) -> _Queue:
        return _Queue(self)

    def side_stream(self, number: int) -> torch.cuda.Stream:
        streams: dict[int, PrivateStream] = vars(self._of_thread).setdefault("streams", {})
        if number not in streams:
            streams[number] = PrivateStream(self.index)
        return streams[number].stream

    def prepare(self, function: Function, variant: Variant) -> None:
        self._builder.start(function, variant)

    def load(self, function: Function, variant: Variant, programs: int) -> Start:
        """Triton's launcher is called directly: its usual way in costs more than most of our kernels take."""
        kernel = self._builder.start(function, variant)()
        launch, settings = kernel.run, settings_of(function, variant)  # `run` loads it on the current device.
        entry, metadata = kernel.function, kernel.packed_metadata

        def start(stream: int, *arguments: float) -> None:
            launch(programs, 1, 1, stream, entry, metadata, None, None, None, *arguments, *settings)

        return start

    def can_time(self) -> bool:
        return not self.is_capturing()

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def seconds(self, run: Callable[[], None]) -> float:
        try:
            run()
        except triton.OutOfResources:
            return math.inf
        return float(triton.testing.do_bench(run, _WARM_UP_MS, _TIMED_MS, return_mode="median")) / 1000

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.index)

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """What replays the work of `run`, and what `run` returned. Nothing runs yet.

        All graphs of a device share their memory, so a replay and the copying of its results go under `replaying`.
        """
        with torch.cuda.device(self.index):
            self._start_cublas()
            self.synchronize()
            torch.cuda.empty_cache()  # A graph's pool cannot borrow from the cache, and a capture cannot free it.
            neighbour = next(iter(self._graphs), None)  # Held, since the memory goes with its last graph.
            pool = neighbour.pool() if neighbour else torch.cuda.graph_pool_handle()
            with without_collection(), _own_cublas_workspaces():  # A capture does not survive another graph's end.
                try:
                    graph, results = self._record(run, pool)
                except RuntimeError:
                    self._recover(pool)
                    raise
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

    def follow_last_replay(self) -> None:
        stream = torch.cuda.current_stream(self.index)
        if self._last_replay is not None and self._last_replay != stream:
            stream.wait_stream(self._last_replay)
        self._last_replay = stream

    def _start_cublas(self) -> None:
        """It cannot make its handles during a capture."""
        square = torch.zeros(16, 16, device=torch.device("cuda", self.index))
        torch.addmm(square[0], square, square @ square)


@contextlib.contextmanager
def _own_cublas_workspaces() -> Iterator[None]:
    """They must lie in the graph's memory: torch frees the others when a graph is dropped, or Inductor captures."""
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()


cuda_device = functools.cache(Cuda)
