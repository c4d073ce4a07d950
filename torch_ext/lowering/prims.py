"""The primitives that torch's decompositions end in."""

from collections.abc import Sequence

import torch

from ..ir.index import Index
from ..ir.scalar import Scalar, apply
from ..ir.tensor import Tensor
from ..torch_compat import fused_multiply_add
from . import arithmetic, assembly, creation, reductions, views
from .building import broadcast, converted
from .pointwise import PointwiseTable, binary
from .registry import Result

lowers = PointwiseTable()
prims = torch.ops.prims


@lowers(prims.convert_element_type, prims.clone)
def convert(a: Tensor, out: Result) -> Tensor:
    return converted(a, out.dtype)


@lowers(prims.view_of, prims.collapse_view, prims.collapse, prims.split_dim, prims.squeeze, prims.reshape)
def reshape(a: Tensor, out: Result, **dimensions: object) -> Tensor:
    return views.reshape(a, out.shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(a: Tensor, shape: object, broadcast_dimensions: Sequence[int], out: Result) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, a.shape))
    return broadcast(views.reshape(a, [sizes.get(dim, 1) for dim in range(len(out.shape))]), out.shape)


@lowers(prims.transpose)
def transpose(a: Tensor, permutation: Sequence[int]) -> Tensor:
    return views.permute(a, permutation)


@lowers(prims.rev)
def rev(a: Tensor, dims: Sequence[int]) -> Tensor:
    return views.flip(a, dims)


@lowers(prims.cat)
def cat(tensors: Sequence[Tensor], dim: int, out: Result) -> Tensor:
    return assembly.cat(tensors, dim, out)


@lowers(prims.iota)
def iota(length: Index, start: Index, step: Index, requires_grad: bool, out: Result) -> Tensor:
    return creation.arange(None, out, start, step)


@lowers(prims.sum)
def sum_(inp: Tensor, dims: Sequence[int], output_dtype: object, out: Result) -> Tensor:
    return reductions.sum_(inp, out, dims) if dims else inp


@lowers(prims.var)
def var(inp: Tensor, dims: Sequence[int], correction: float, output_dtype: object, out: Result) -> Tensor:
    return reductions.var(inp, dims, correction, out)


@lowers.pointwise(prims.where)
def where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    return arithmetic.where(condition, a, b)


if _fma := fused_multiply_add():

    @lowers.pointwise(_fma)
    def fma(a: Scalar, b: Scalar, c: Scalar) -> Scalar:
        return apply("fma", a, b, c) if a.dtype.is_floating_point else a * b + c


for _name in ("add", "sub", "mul", "maximum", "minimum"):
    lowers.pointwise(getattr(prims, _name).default)(binary(_name))
