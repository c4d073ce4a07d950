"""Tensors made from nothing: fills, ranges and random numbers."""

from typing import Any

import torch

from ..graph.primitives import kiln
from ..ir.index import dot
from ..ir.scalar import Position, Scalar, Uniform, cast
from ..ir.tensor import Indices, Tensor, dense_strides
from .building import broadcast, converted, filled, generate, number
from .registry import Result, Table, Unsupported, aten

lowers = Table()


@lowers(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero)
@lowers(aten.empty.memory_format, aten.empty_like, aten.new_empty)
@lowers(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted, aten._efficientzerotensor)
def zeros(out: Result, x: object = None, stride: object = None, physical_layout: object = None) -> Tensor:
    return filled(out.shape, 0, out.dtype)


@lowers(aten.ones.default, aten.ones_like, aten.new_ones)
def ones(out: Result, x: object = None) -> Tensor:
    return filled(out.shape, 1, out.dtype)


@lowers(aten.full.default, aten.full_like, aten.new_full)
def full(fill_value: Any, out: Result, x: object = None) -> Tensor:
    return filled(out.shape, fill_value, out.dtype)


@lowers(aten.scalar_tensor)
def scalar_tensor(s: Any, out: Result) -> Tensor:
    return filled((), s, out.dtype)


@lowers(aten.fill.Scalar, aten.fill.Tensor)
def fill(x: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return broadcast(converted(value, x.dtype), x.shape)
    return filled(x.shape, value, x.dtype)


@lowers(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(end: Any, out: Result, start: Any = 0, step: Any = 1) -> Tensor:
    if not any(isinstance(value, float) for value in (start, step)):
        return Tensor(out.shape, out.dtype, lambda at: cast(Position(start + at[0] * step), out.dtype))
    if not out.dtype.is_floating_point:
        raise Unsupported("it counts integers in fractional steps")
    first, stride = number(start, torch.float64), number(step, torch.float64)

    def at(indices: Indices) -> Scalar:
        return cast(first + cast(Position(indices[0]), torch.float64) * stride, out.dtype)

    return Tensor(out.shape, out.dtype, at)


@lowers(kiln.uniform)
def uniform(seed: Tensor, out: Result) -> Tensor:
    return generate(out.shape, lambda at: Uniform(seed.at([]), dot(at, dense_strides(out.shape))))
