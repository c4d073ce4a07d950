"""Writes at indices that come from data. Writes that may collide run in order, so results are deterministic."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from ..ir.dtypes import HALVES
from ..ir.index import Axis, Index, product
from ..ir.operators import identity, operator_on
from ..ir.scalar import apply, select
from ..ir.tensor import Buffer, Indices, Mode, Stage, Tensor, domain, stage_of
from .building import broadcast, converted, elementwise, filled, generate, lookup, normalize_dim, number, replaced
from .indexing import advanced_indexing, at_least_1d
from .reductions import cumsum
from .registry import Result, Table, Unsupported, aten
from .views import reshape

lowers = Table()
Write = Callable[[Tensor, Tensor, str], Tensor]  # Into a base: values, and how they combine with it.
_COMBINES = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "maximum", "amin": "minimum"}


def scattered(
    base: Tensor, updates: Tensor, colliding: Container[int], target: Callable[[Indices], Indices], combine: str = ""
) -> Tensor:
    """`base` with each update written at `target`. Only along the `colliding` dimensions may two updates meet."""
    if combine and base.dtype in HALVES:
        raise Unsupported("eager accumulates half precision in its own order")
    axes, indices = domain(updates.shape)
    inner = tuple(index for dim, index in enumerate(indices) if dim in colliding and isinstance(index, Axis))
    stage = Stage(
        axes=tuple(axis for axis in axes if axis not in inner),
        indices=tuple(target(indices)),
        value=converted(updates, base.dtype).at(indices),
        inner=inner,
        mode=Mode.ACCUMULATE if combine else Mode.STORE,
        combine=operator_on(combine, base.dtype),
        overwrites=True,
    )
    return Buffer(base.shape, base.dtype, [stage_of(base), stage]).read()


def _elementwise(x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    base, index, dim = at_least_1d(x), at_least_1d(index), normalize_dim(dim, x.rank)
    position = lookup(index, base.shape[dim])
    updates = Tensor(index.shape, source.dtype, at_least_1d(source).at)
    return reshape(scattered(base, updates, [dim], lambda at: replaced(at, dim, position(at)), combine), x.shape)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(x: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None, reduce: str = "") -> Tensor:
    source = filled(index.shape, value, x.dtype) if src is None else src
    return _elementwise(x, dim, index, source, _COMBINES[reduce] if reduce else "")


@lowers(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(x, dim, index, src, reduce="add")


def _reduced(x: Tensor, source: Tensor, reduce: str, include_self: bool, write: Write) -> Tensor:
    combine = _COMBINES["sum" if reduce == "mean" else reduce]
    if reduce == "mean" and not x.dtype.is_floating_point:
        raise Unsupported("it averages integers")
    if not include_self:
        start = identity(operator_on(combine, x.dtype), x.dtype)
        x = write(x, filled(source.shape, start, x.dtype), "")
    result = write(x, source, combine)
    if reduce != "mean":
        return result
    counts = write(filled(x.shape, int(include_self), x.dtype), filled(source.shape, 1, x.dtype), "add")
    return elementwise(lambda total, count: total / apply("maximum", count, 1), result, counts)


@lowers(aten.scatter_reduce.two)
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    return _reduced(x, src, reduce, include_self, lambda base, values, how: _elementwise(base, dim, index, values, how))


def _along(x: Tensor, dim: int, index: Tensor, source: Tensor, combine: str) -> Tensor:
    base, index, dim = at_least_1d(x), at_least_1d(index), normalize_dim(dim, x.rank)
    position = lookup(index, base.shape[dim])
    updates = at_least_1d(source)
    return reshape(scattered(base, updates, [dim], lambda at: replaced(at, dim, position([at[dim]])), combine), x.shape)


@lowers(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    factor = number(alpha, x.dtype)
    return _along(x, dim, index, elementwise(lambda value: value * factor, source), "add")


@lowers(aten.index_reduce.default)
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    return _reduced(x, source, reduce, include_self, lambda base, values, how: _along(base, dim, index, values, how))


@lowers(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    flat, positions, values = (reshape(each, [each.elements]) for each in (x, index, source))
    return reshape(index_put(flat, [positions], values, accumulate), x.shape)


@lowers(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor, out: Result) -> Tensor:
    old, chosen = (reshape(broadcast(each, out.shape), [product(out.shape)]) for each in (x, mask))
    counts = cumsum(chosen, 0, Result(chosen.shape, torch.int64))
    position = lookup(elementwise(lambda count: apply("maximum", count - 1, 0), counts), source.elements)
    values = reshape(source, [source.elements])
    return reshape(
        generate(old.shape, lambda at: select(chosen.at(at), values.at([position(at)]), old.at(at))), out.shape
    )


@lowers(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _along(x, dim, index, source, "")


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    match indices:
        case [*skipped, Tensor(dtype=torch.bool) as mask] if not any(skipped) and values.elements == 1:
            mask = reshape(mask, (*mask.shape, *[1] * (x.rank - len(skipped) - mask.rank)))
            update = converted(reshape(values, ()), x.dtype)
            return elementwise(lambda old, m, new: select(m, old + new if accumulate else new, old), x, mask, update)
    shape, colliding, target = advanced_indexing(x.shape, indices)
    updates = broadcast(reshape(values, values.shape[max(values.rank - len(shape), 0) :]), shape)
    return scattered(x, updates, colliding, target, "add" if accumulate else "")


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    grad_output: Tensor, indices: Tensor, num_weights: Index, padding_idx: Index, scale_grad_by_freq: bool, out: Result
) -> Tensor:
    if scale_grad_by_freq:
        raise Unsupported("it scales gradients by frequency")
    if padding_idx != -1:
        padding, ids = number(padding_idx, indices.dtype), reshape(indices, (*indices.shape, 1))
        grad_output = elementwise(lambda grad, id_: select(apply("eq", id_, padding), 0, grad), grad_output, ids)
    row = lookup(indices, num_weights)
    zeros = filled(out.shape, 0, out.dtype)
    return scattered(zeros, grad_output, range(indices.rank), lambda at: [row(at[:-1]), at[-1]], "add")
