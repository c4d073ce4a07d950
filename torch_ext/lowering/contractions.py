"""Matrix products, convolutions and attention."""

from collections.abc import Sequence
from typing import Any

import torch

from ..ir.contraction import Attention, Contraction, Convolution, Matmul, TileElement, Window
from ..ir.dtypes import name_of
from ..ir.index import Index
from ..ir.scalar import Scalar
from ..ir.tensor import Buffer, Indices, Tensor, dense_strides, stage_of
from .arithmetic import rsqrt, scaled
from .building import broadcast, elementwise, number, reduce
from .registry import Result, Table, Unsupported, aten
from .views import reshape

lowers = Table()


def _require_float32(*operands: Tensor | None) -> None:
    for operand in operands:
        if operand is not None and operand.dtype != torch.float32:
            raise Unsupported(f"the tuned routine takes float32, not {name_of(operand.dtype)}")


def result_of(contraction: Contraction) -> Buffer:
    shape = (contraction.batches, contraction.rows, contraction.columns)
    stage = stage_of(Tensor(shape, torch.float32, lambda at: TileElement(*at)))
    return Buffer(shape, torch.float32, [stage], contraction)


@lowers(aten.bmm.default)
def bmm(x: Tensor, mat2: Tensor) -> Tensor:
    _require_float32(x, mat2)
    (batches, rows, depth), columns = x.shape, mat2.shape[2]
    if depth == 1:
        return elementwise(lambda left, right: left * right + 0, x, mat2)
    return result_of(Matmul(batches, rows, columns, {"left": stage_of(x), "right": stage_of(mat2)}, depth)).read()


@lowers(aten.mm.default)
def mm(x: Tensor, mat2: Tensor) -> Tensor:
    return reshape(bmm(reshape(x, (1, *x.shape)), reshape(mat2, (1, *mat2.shape))), (x.shape[0], mat2.shape[1]))


@lowers(aten.mv)
def mv(x: Tensor, vec: Tensor) -> Tensor:
    return reshape(mm(x, reshape(vec, (*vec.shape, 1))), x.shape[:1])


@lowers(aten.dot, aten.vdot)
def dot(x: Tensor, tensor: Tensor | None = None, other: Tensor | None = None) -> Tensor:
    second = tensor or other
    assert second is not None
    if x.dtype == torch.bool:
        raise Unsupported("it multiplies booleans")
    return reshape(reduce("add", elementwise(Scalar.__mul__, x, second), [0]), ())


def _added(bias: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    _require_float32(bias)
    if alpha == 0:
        raise Unsupported("its product is scaled by zero")
    bias_factor, factor = number(beta, product.dtype), number(alpha, product.dtype)
    if beta == 0:  # Eager then ignores the bias, NaN included.
        return elementwise(lambda value: scaled(value, factor), product)
    return elementwise(lambda value, offset: scaled(value, factor) + scaled(offset, bias_factor), product, bias)


@lowers(aten.addmm.default)
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _added(x, mm(mat1, mat2), beta, alpha)


@lowers(aten.addmv)
def addmv(x: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _added(x, mv(mat, vec), beta, alpha)


@lowers(aten.baddbmm.default)
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any) -> Tensor:
    return _added(x, bmm(batch1, batch2), beta, alpha)


def as_planes(tensor: Tensor) -> Tensor:
    """A 1-D convolution is a 2-D one of height 1."""
    return tensor if tensor.rank == 4 else reshape(tensor, (*tensor.shape[:2], 1, tensor.shape[2]))


def windows(
    x: Indices, out: Indices, weight: Indices, stride: Indices, padding: Indices, dilation: Indices
) -> tuple[Window, Window]:
    """From the shapes of a convolution's input, result and weight."""
    if len(x) not in (3, 4):
        raise Unsupported("only 1-D and 2-D convolutions are generated")
    settings = [list(values) * (len(x) - 2) if len(values) == 1 else values for values in (stride, padding, dilation)]
    found = [Window(*values) for values in zip(x[2:], out[2:], weight[2:], *settings)]
    return (found[0] if len(found) == 2 else Window(1, 1, 1, 1, 0, 1)), found[-1]


def convolve(x: Tensor, weight: Tensor, height: Window, width: Window, groups: Index) -> Tensor:
    operands = {"input": stage_of(as_planes(x)), "weight": stage_of(as_planes(weight))}
    pixels = height.output * width.output
    problem = Convolution(x.shape[0], weight.shape[0], pixels, operands, groups, x.shape[1], height, width)
    return reshape(result_of(problem).read(), (x.shape[0], weight.shape[0], height.output, width.output))


@lowers(aten.convolution)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Indices,
    padding: Indices,
    dilation: Indices,
    transposed: bool,
    output_padding: object,
    groups: Index,
    out: Result,
) -> Tensor:
    _require_float32(x, weight, bias)
    if transposed:
        raise Unsupported("it is a transposed convolution")
    height, width = windows(x.shape, out.shape, weight.shape, stride, padding, dilation)
    result = reshape(convolve(x, weight, height, width, groups), out.shape)
    if bias is None:
        return result
    return elementwise(Scalar.__add__, result, reshape(bias, (*bias.shape, *[1] * (x.rank - 2))))


def by_head(tensor: Tensor, batch: Index, heads: Index) -> Tensor:
    """[batch, heads or a divisor of it, position, feature] as one matrix for each head."""
    sharing = heads // tensor.shape[1]
    shape = (batch * heads, *tensor.shape[2:])
    return Tensor(shape, tensor.dtype, lambda at: tensor.at([at[0] // heads, at[0] % heads // sharing, *at[1:]]))


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
    out: Sequence[Result | None],
) -> list[Tensor]:
    _require_float32(query, key, value, attn_mask)
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    tensors = {"query": query, "key": key, "value": value}
    if attn_mask is not None:
        tensors["mask"] = broadcast(attn_mask, (batch, heads, queries, keys))
    operands = {name: stage_of(by_head(tensor, batch, heads)) for name, tensor in tensors.items()}
    factor = rsqrt(number(features, torch.float32)) if scale is None else number(scale, torch.float32)
    problem = Attention(batch * heads, queries, value.shape[3], operands, keys, features, is_causal, factor)
    result = result_of(problem)
    results = [reshape(result.read(), (batch, heads, queries, value.shape[3]))]
    if out[1] is not None:
        shape = (batch, heads, queries)
        problem.side_results.append(Buffer(shape, torch.float32, beside=result, strides=dense_strides(shape)))
        results.append(Tensor(shape, torch.float32, problem.side_results[0].read().at))
    return results
