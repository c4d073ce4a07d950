"""Launches a matrix product or a convolution: in its library or as our own kernel, whichever is faster there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...toolchain.choices import choose
from ...torch_compat import reinterpret
from .device import Device
from .launchers import MAX_BINDINGS, Binding, FunctionLauncher, Numbers, allows_tf32, evaluate, key_of
from .records import Product, Variant, View

Multiply: TypeAlias = Callable[[Any, Numbers, tuple[float, ...], Sequence[Tensor]], None]
_TILES_TRIED = 3


class ProductLauncher:
    """Beside pointers it takes the tensors that they point into, since the libraries are reached through ATen."""

    def __init__(self, product: Product, device: Device, mode: str) -> None:
        self.product, self.device, self.mode = product, device, mode
        self.finish, self.pack = (
            FunctionLauncher(x, device, mode) if x else None for x in (product.finish, product.pack)
        )
        self.ways: dict[object, Multiply] = {}
        if product.fused and self.may_choose():
            traced = Binding(product.fused, device, product.fused.hints)
            traced.prepare(self.variants(traced))

    def __call__(
        self, handle: Any, pointers: Numbers, sizes: Numbers, floats: tuple[float, ...], tensors: Sequence[Tensor]
    ) -> None:
        multiply = self.ways.get(key := key_of(pointers, sizes))
        if multiply is None:
            if len(self.ways) >= MAX_BINDINGS:
                self.ways.clear()
            multiply = self.ways[key] = self.bind(handle, pointers, sizes, floats, tensors)
        multiply(handle, pointers, floats, tensors)

    def may_choose(self) -> bool:
        """A choice by the clock may differ between machines, and with it the order of the sums."""
        return not (torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic)

    def variants(self, binding: Binding) -> list[Variant]:
        return binding.variants(every=True)[: None if self.mode == "max-autotune" else _TILES_TRIED]

    def bind(
        self, handle: Any, pointers: Numbers, sizes: Numbers, floats: tuple[float, ...], tensors: Sequence[Tensor]
    ) -> Multiply:
        fused, device = self.product.fused, self.device
        if fused is None:
            return self.by_library(sizes)
        binding = Binding(fused, device, sizes, (0, *pointers) if self.pack else pointers)
        variants = self.variants(binding)

        @functools.cache
        def way(variant: Variant | None) -> Multiply:
            return self.by_library(sizes) if variant is None else self.by_tiles(binding, variant, sizes)

        def seconds(variant: Variant | None) -> float:
            binding.prepare(variants)
            return device.seconds(lambda: way(variant)(handle, pointers, floats, tensors), self.mode)

        if not (device.can_time() and fused.is_repeatable and self.may_choose()):
            return way(variants[0] if self.mode == "max-autotune" else None)
        settings = self.mode, allows_tf32(), torch.backends.cudnn.conv.fp32_precision, binding.multiples  # type: ignore[attr-defined]
        candidates = {"library": None, **{str(each.shape): each for each in variants}}
        return way(choose(f"{binding.identity} {settings}", candidates, seconds))

    def by_tiles(self, binding: Binding, variant: Variant, sizes: Numbers) -> Multiply:
        start, pack, allocate = binding.load(variant), self.pack, self.device.allocate
        if pack is None:
            return lambda handle, pointers, floats, _: start(handle, *pointers, *sizes, *floats)
        layout = (evaluate(self.product.packed, sizes),), (1,), pack.function.pointers[0]

        def multiply(handle: Any, pointers: Numbers, floats: tuple[float, ...], _: Sequence[Tensor]) -> None:
            packed = allocate(*layout)
            pointers = packed.data_ptr(), *pointers
            pack(handle, pointers, sizes, floats)
            start(handle, *pointers, *sizes, *floats)

        return multiply

    def by_library(self, sizes: Numbers) -> Multiply:
        product, finish = self.product, self.finish
        routine = getattr(torch, product.routine)
        settings = [[evaluate(size, sizes) for size in each] for each in product.settings]

        def placed(view: View) -> tuple[int, Numbers, Numbers, int, int]:
            shape, strides = (tuple(evaluate(size, sizes) for size in each) for each in (view.shape, view.strides))
            return view.pointer, shape, strides, evaluate(view.start, sizes), product.pointers[view.pointer].itemsize

        views = [placed(view) for view in (*product.operands, product.result) if view]
        order = torch.channels_last if settings else torch.contiguous_format

        def multiply(handle: Any, pointers: Numbers, floats: tuple[float, ...], tensors: Sequence[Tensor]) -> None:
            operands = [
                reinterpret(tensors[n], shape, strides, (pointers[n] - tensors[n].data_ptr()) // size + start)
                for n, shape, strides, start, size in views
            ]
            if finish:
                result = routine(*operands, *([None, *settings] if settings else ())).contiguous(memory_format=order)
                finish(handle, (result.data_ptr(), *pointers), sizes, floats)
            else:
                routine(*operands[:-1], out=operands[-1])

        return multiply
