"""What a plan calls to start a kernel. For each set of sizes, a launcher settles once how that is done."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from ...toolchain.choices import choose
from ..sizes import SizeText
from .device import Device, Start
from .records import Function, Variant
from .shapes import coarsened, loop_shapes, power_of_two, programs, tile_shapes

Numbers: TypeAlias = tuple[int, ...]

MAX_BINDINGS = 1024
_NARROW_REACH = 2**31 - 2**20  # The spare lanes of a last block count on past the extent.


@functools.cache
def _compiled(text: str) -> Any:
    return compile(text, "<kiln size>", "eval")


def evaluate(text: SizeText, sizes: Sequence[int]) -> int:
    return text if isinstance(text, int) else eval(_compiled(text), {f"s{n}": size for n, size in enumerate(sizes)})


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def key_of(pointers: Numbers, sizes: Numbers) -> object:
    """Calls with one key are started alike."""
    return (sizes, tuple(each & 15 for each in pointers)) if functools.reduce(operator.or_, pointers, 0) & 15 else sizes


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
            shapes = tile_shapes(function, self.batches, self.extents, self.device.processors)
        else:
            shapes = loop_shapes(function, self.extents, self.device.processors, every)
        if (most := self.device.max_programs) and function.batches is None:
            shapes = [coarsened(function.dimensions, self.extents, shape, most) for shape in shapes[:1]]
        is_tf32 = bool(function.shapes) and allows_tf32()
        return [Variant(shape, self.is_wide, self.multiples, is_tf32) for shape in shapes[: None if every else 1]]

    def prepare(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            self.device.prepare(self.function, variant)

    def load(self, variant: Variant) -> Start:
        count = self.batches * programs(self.function.dimensions, self.extents, variant.shape.blocks)
        return self.device.load(self.function, variant, count) if count else lambda *arguments: None


class FunctionLauncher:
    def __init__(self, function: Function, device: Device, mode: str) -> None:
        self.function, self.device, self.mode = function, device, mode
        self.starts: dict[object, Start] = {}
        traced = Binding(function, device, function.hints)
        traced.prepare(traced.variants(every=False))

    def __call__(self, handle: Any, pointers: Numbers, sizes: Numbers, floats: tuple[float, ...]) -> None:
        start = self.starts.get(key := key_of(pointers, sizes))
        if start is None:
            if len(self.starts) >= MAX_BINDINGS:
                self.starts.clear()
            start = self.starts[key] = self.bind(handle, pointers, sizes, floats)
        start(handle, *pointers, *sizes, *floats)

    def bind(self, handle: Any, pointers: Numbers, sizes: Numbers, floats: tuple[float, ...]) -> Start:
        binding = Binding(self.function, self.device, sizes, pointers)
        tunes = self.mode == "max-autotune" and self.function.is_repeatable
        variants = binding.variants(every=tunes and self.device.can_time())

        def seconds(variant: Variant) -> float:
            binding.prepare(variants)
            start = functools.cache(lambda: binding.load(variant))
            return self.device.seconds(lambda: start()(handle, *pointers, *sizes, *floats), self.mode)

        return binding.load(choose(binding.identity, {str(each.shape): each for each in variants}, seconds))
