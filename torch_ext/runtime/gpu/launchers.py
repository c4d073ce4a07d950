"""What a plan calls to start a kernel. For each set of sizes, a launcher settles once how that is done."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ...toolchain.choices import choose
from ...torch_compat import reinterpret
from ..sizes import SizeText
from .device import Device, Start
from .records import Function, GpuKernel, Matrices, Product, Variant
from .shapes import coarsened, loop_shapes, power_of_two, programs, tile_shapes

Numbers: TypeAlias = tuple[int, ...]
Multiply: TypeAlias = Callable[[Any, Sequence[torch.Tensor], Numbers, tuple[float, ...]], None]

_NARROW_REACH = 2**31 - 2**20  # The spare lanes of a last block count on past the extent.
_MAX_BINDINGS = 1024


def launcher_for(kernel: GpuKernel, device: Device, tunes: bool) -> Callable[..., None]:
    if isinstance(kernel, Product):
        return ProductLauncher(kernel, device, tunes)
    return FunctionLauncher(kernel, device, tunes)


@functools.cache
def _compiled(text: str) -> Any:
    return compile(text, "<kiln size>", "eval")


def evaluate(text: SizeText, sizes: Sequence[int]) -> int:
    return text if isinstance(text, int) else eval(_compiled(text), {f"s{n}": size for n, size in enumerate(sizes)})


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


class Binding:
    """A function at one set of sizes."""

    def __init__(self, function: Function, device: Device, sizes: Sequence[int], pointers: Sequence[int] = ()) -> None:
        self.function, self.device = function, device
        self.extents = [evaluate(dimension.extent, sizes) for dimension in function.dimensions]
        self.batches = evaluate(function.batches or 1, sizes)
        self.is_wide = evaluate(function.reach, list(map(abs, sizes))) > _NARROW_REACH
        self.multiples = tuple(value % 16 == 0 for value in (*(pointers or [0] * len(function.pointers)), *sizes))

    @property
    def identity(self) -> str:
        """Sizes within a factor of two share their winner."""
        return f"{self.device.identity} {self.function.name} {[power_of_two(n) for n in (self.batches, *self.extents)]}"

    def variants(self, every: bool) -> list[Variant]:
        function = self.function
        if function.shapes:
            shapes = function.shapes
        elif function.batches is not None:
            shapes = tile_shapes(self.extents, max(dtype.itemsize for dtype in function.pointers[:2]))
        else:
            shapes = loop_shapes(function.dimensions, self.extents, self.device.processors, every)
        if (most := self.device.max_programs) and not function.shapes:
            shapes = [coarsened(function.dimensions, self.extents, shape, most) for shape in shapes[:1]]
        is_tf32 = function.batches is not None and allows_tf32()
        return [Variant(shape, self.is_wide, self.multiples, is_tf32) for shape in shapes[: None if every else 1]]

    def prepare(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            self.device.prepare(self.function, variant)

    def load(self, variant: Variant) -> Start:
        count = self.batches * programs(self.function.dimensions, self.extents, variant.shape.blocks)
        return self.device.load(self.function, variant, count) if count else lambda *arguments: None


class FunctionLauncher:
    def __init__(self, function: Function, device: Device, tunes: bool) -> None:
        self.function, self.device, self.tunes = function, device, tunes and function.is_repeatable
        self.starts: dict[tuple[Numbers, Numbers], Start] = {}
        traced = Binding(function, device, function.hints)
        traced.prepare(traced.variants(every=False))

    def __call__(self, stream: Any, pointers: Numbers, sizes: Numbers, floats: tuple[float, ...]) -> None:
        key = sizes, tuple(each & 15 for each in pointers) if functools.reduce(operator.or_, pointers, 0) & 15 else ()
        start = self.starts.get(key)
        if start is None:
            if len(self.starts) >= _MAX_BINDINGS:
                self.starts.clear()
            start = self.starts[key] = self.bind(stream, pointers, sizes, floats)
        start(stream, *pointers, *sizes, *floats)

    def bind(self, stream: Any, pointers: Numbers, sizes: Numbers, floats: tuple[float, ...]) -> Start:
        binding = Binding(self.function, self.device, sizes, pointers)
        variants = binding.variants(every=self.tunes and self.device.can_time())

        def seconds(variant: Variant) -> float:
            binding.prepare(variants)
            start = functools.cache(lambda: binding.load(variant))
            return self.device.seconds(lambda: start()(stream, *pointers, *sizes, *floats))

        return binding.load(choose(binding.identity, {str(each.shape): each for each in variants}, seconds))


class ProductLauncher:
    """It takes tensors and offsets in their elements, since cuBLAS is reached through ATen."""

    def __init__(self, product: Product, device: Device, tunes: bool) -> None:
        self.product, self.device = product, device
        self.finish = product.finish and FunctionLauncher(product.finish, device, tunes)
        self.ways: dict[object, Multiply] = {}

    def __call__(
        self, stream: Any, tensors: Sequence[torch.Tensor], offsets: Numbers, sizes: Numbers, floats: tuple[float, ...]
    ) -> None:
        key: object = sizes
        if self.product.fused:
            key = sizes, allows_tf32(), *(pointer & 15 for pointer in _pointers(tensors, offsets))
        multiply = self.ways.get(key)
        if multiply is None:
            if len(self.ways) >= _MAX_BINDINGS:
                self.ways.clear()
            multiply = self.ways[key] = self.bind(stream, tensors, offsets, sizes, floats)
        multiply(stream, tensors, offsets, floats)

    def bind(
        self, stream: Any, tensors: Sequence[torch.Tensor], offsets: Numbers, sizes: Numbers, floats: tuple[float, ...]
    ) -> Multiply:
        if self.product.fused is None:
            return self.by_library(sizes)
        binding = Binding(self.product.fused, self.device, sizes, _pointers(tensors, offsets))
        variants = binding.variants(every=True)

        @functools.cache
        def way(variant: Variant | None) -> Multiply:
            if variant is None:
                return self.by_library(sizes)
            start = binding.load(variant)
            return lambda stream, tensors, offsets, floats: start(stream, *_pointers(tensors, offsets), *sizes, *floats)

        def seconds(variant: Variant | None) -> float:
            binding.prepare(variants)
            return self.device.seconds(lambda: way(variant)(stream, tensors, offsets, floats))

        if not (self.device.can_time() and binding.function.is_repeatable):
            return way(variants[0])
        candidates = {"cuBLAS": None, **{str(each.shape): each for each in variants}}
        return way(choose(f"{binding.identity} {allows_tf32()}", candidates, seconds))

    def by_library(self, sizes: Numbers) -> Multiply:
        product, finish = self.product, self.finish
        routine = getattr(torch, product.routine)

        def placed(view: Matrices) -> tuple[int, Numbers, Numbers, int]:
            shape, strides = (tuple(evaluate(size, sizes) for size in each) for each in (view.shape, view.strides))
            return view.pointer, shape, strides, evaluate(view.start, sizes)

        views = [placed(view) for view in (product.result, product.bias, product.left, product.right) if view]

        def multiply(stream: Any, tensors: Sequence[torch.Tensor], offsets: Numbers, floats: tuple[float, ...]) -> None:
            result, *operands = (
                reinterpret(tensors[n], shape, steps, offsets[n] + at) for n, shape, steps, at in views
            )
            routine(*operands, out=result)
            if finish:
                finish(stream, _pointers(tensors, offsets), sizes, floats)

        return multiply


def _pointers(tensors: Sequence[torch.Tensor], offsets: Numbers) -> Numbers:
    return tuple(tensor.data_ptr() + offset * tensor.itemsize for tensor, offset in zip(tensors, offsets))
