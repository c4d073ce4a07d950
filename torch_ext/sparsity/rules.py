"""The operators that work on a sparse matrix's entries alone. Each rule may decline with NotImplemented."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_compat import OpOverload, is_accumulating_gradient, schema_of
from .entries import Entries
from .operators import kiln
from .zeros import Fill, fill_value, is_pointwise

aten = torch.ops.aten
RULES: dict[OpOverload, Callable[..., Any]] = {}
_FACTORIES = {aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros}


def apply_rule(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if operator in RULES:
        return RULES[operator](*args, **kwargs)
    if operator.overloadpacket in _FACTORIES:
        return operator(args[0].stored, *args[1:], **kwargs)
    if operator is aten.zero_.default:
        args[0].stored.zero_()
        return args[0]
    if operator is aten.copy_.default:
        return _copy(*args[:2])
    if not is_pointwise(operator):
        return NotImplemented
    if not schema_of(operator).is_mutable:
        return _pointwise(operator, args, kwargs)
    name, _, overload = operator.__name__.partition(".")
    functional = getattr(getattr(aten, name.removesuffix("_")), overload, None) if name.endswith("_") else None
    if functional and isinstance(target := args[0], Entries):
        result = _pointwise(functional, args, kwargs)
        if isinstance(result, Entries) and result.is_like(target):
            target.stored.copy_(result.stored)
            return target
    return NotImplemented


def _copy(target: Tensor, source: Tensor) -> Any:
    """Between matrices with the same entries, as when a module loads its buffers."""
    if not (isinstance(target, Entries) and isinstance(source, Entries) and target.shape == source.shape):
        return NotImplemented
    is_traced = type(target.stored) is not Tensor
    if not target.is_like(source) and (is_traced or not all(map(torch.equal, target.coordinates, source.coordinates))):
        return NotImplemented
    target.stored.copy_(source.stored)
    return target


def _rule(*operators: OpOverload) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register


def _pointwise(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    shape = tuple(torch.broadcast_shapes(*(each.shape for each in tensors)))
    for lead in (each for each in tensors if isinstance(each, Entries) and each.shape == shape):

        def fill(operand: Any, lead: Entries = lead) -> Any:
            if not isinstance(operand, Tensor):
                return operand
            is_alike = isinstance(operand, Entries) and operand.is_like(lead)
            return Fill(0 if is_alike else None, operand.dtype, is_sparse=is_alike)

        if fill_value(operator, list(map(fill, args)), {key: fill(each) for key, each in kwargs.items()}) == 0:
            named = {key: at_entries(each, lead) for key, each in kwargs.items() if key != "memory_format"}
            stored = operator(*(at_entries(each, lead) for each in args), **named)
            pattern = [each if each.device == stored.device else each.to(stored.device) for each in lead.pattern]
            return type(lead)(stored, pattern, lead.shape, lead.is_transposed)
    return NotImplemented


def at_entries(operand: Any, lead: Entries) -> Any:
    if not isinstance(operand, Tensor) or operand.dim() == 0:
        return operand
    if isinstance(operand, Entries) and operand.is_like(lead):
        return operand.stored
    if isinstance(operand, Entries) and operand.shape == lead.shape:
        wanted = lead.pattern.coordinates(lead.is_transposed != operand.is_transposed)
        return kiln.look_up(operand.stored, *operand.pattern.coordinates(False), *wanted)
    dense = operand.densified("Broadcasting") if isinstance(operand, Entries) else operand
    return kiln.sample(dense if dense.dim() == 2 else dense.unsqueeze(0), *lead.coordinates)


@_rule(aten.alias.default)
def _same(x: Entries) -> Entries:
    return x.holding(x.stored)


@_rule(aten.detach.default)
def _detach(x: Entries) -> Any:
    """Autograd detaches what it keeps as a `.grad`. That must be dense: optimizers and later passes add to it."""
    return NotImplemented if is_accumulating_gradient() else _same(x)


@_rule(aten.view.default, aten._unsafe_view.default, aten.expand.default)
def _resized(x: Entries, size: Sequence[int], **_: Any) -> Any:
    is_same = len(size) == 2 and all(new == -1 or new == old for new, old in zip(size, x.shape))
    return _same(x) if is_same else NotImplemented


@_rule(aten.t.default)
def _t(x: Entries) -> Entries:
    return x.flipped()


@_rule(aten.transpose.int)
def _transpose(x: Entries, first: int, second: int) -> Any:
    return NotImplemented if not _are_dims([first, second]) else x.flipped() if (first - second) % 2 else _same(x)


@_rule(aten.permute.default)
def _permute(x: Entries, dims: Sequence[int]) -> Any:
    is_valid = _are_dims(dims) and sorted(dim % 2 for dim in dims) == [0, 1]
    return _transpose(x, 0, dims[0]) if is_valid else NotImplemented


def _are_dims(dims: Sequence[int]) -> bool:
    return all(-2 <= dim < 2 for dim in dims)


@_rule(aten.mm.default)
def _mm(left: Tensor, right: Tensor) -> Any:
    if left.dim() != 2 or right.dim() != 2 or left.shape[1] != right.shape[0] or left.dtype != right.dtype:
        described = (f"{each.dtype} {list(each.shape)}" for each in (left, right))
        raise RuntimeError("These cannot be multiplied as matrices: {} and {}".format(*described))
    if not isinstance(left, Entries):
        assert isinstance(right, Entries)
        return _times(right.flipped(), left.t()).t().contiguous()
    return _times(left, right.densified("aten.mm of two sparse matrices") if isinstance(right, Entries) else right)


def _times(x: Entries, dense: Tensor) -> Tensor:
    pattern, dense = x.pattern, dense.contiguous()
    starts, pieces = (
        (pattern.column_starts, pattern.column_pieces) if x.is_transposed else (pattern.row_starts, pattern.row_pieces)
    )
    count = x.shape[0] if pieces.shape[0] == 0 else starts.shape[0] - 1
    if x.is_transposed:
        sums = kiln.sparse_product(kiln.by_columns(x.stored, pattern), starts, pattern.ordered_rows, dense, count)
    else:
        sums = kiln.sparse_product(x.stored, starts, pattern.columns, dense, count)
    if pieces.shape[0] == 0:
        return sums
    each_piece = torch.arange(sums.shape[0], dtype=torch.int32, device=x.device)
    return kiln.sparse_product(sums.new_ones(sums.shape[0]), pieces, each_piece, sums, x.shape[0])


@_rule(aten.mv.default)
def _mv(x: Tensor, vector: Tensor) -> Any:
    return _mm(x, vector.unsqueeze(1)).squeeze(1).clone()


@_rule(aten.addmm.default, aten._sparse_addmm.default)
def _addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if isinstance(bias, Entries):
        return NotImplemented
    product = _mm(left, right) if alpha == 1 else _mm(left, right) * alpha
    return product.add(bias, alpha=beta) if beta else product


@_rule(aten.addmv.default)
def _addmv(bias: Tensor, x: Tensor, vector: Tensor, **factors: float) -> Any:
    return _addmm(bias.unsqueeze(-1), x, vector.unsqueeze(1), **factors).squeeze(1).clone()


def _reduced(x: Entries, dim: Sequence[int] | None, keepdim: bool, reduce: Callable[[Entries | None], Tensor]) -> Any:
    """`reduce` gets the matrix whose rows are to be reduced, or None for all entries."""
    dims = {each % 2 for each in dim or (0, 1)}
    if not _are_dims(dim or ()) or len(dims) < len(dim or ()) or 0 in x.shape:
        return NotImplemented
    result = reduce(None if len(dims) == 2 else x if 1 in dims else x.flipped())
    shape = [1 if each in dims else size for each, size in enumerate(x.shape) if keepdim or each not in dims]
    return result.view(shape).clone()


@_rule(aten.sum.default, aten.sum.dim_IntList)
def _sum(x: Entries, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    x = x.holding(x.stored.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)))

    def reduce(rows: Entries | None) -> Tensor:
        return x.stored.sum(dtype=x.dtype) if rows is None else _times(rows, x.stored.new_ones(rows.shape[1], 1))

    return _reduced(x, dim, keepdim, reduce)


@_rule(aten.mean.default, aten.mean.dim)
def _mean(x: Entries, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    if not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    total = _sum(x, dim, keepdim, dtype=torch.promote_types(dtype or x.dtype, torch.float32))
    if total is NotImplemented:
        return total
    return (total / math.prod(x.shape[each] for each in dim or (0, 1))).to(dtype or x.dtype)


@_rule(aten.linalg_vector_norm.default)
def _norm(x: Entries, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if order < 0 or not x.is_floating_point():
        return NotImplemented
    sizes = x.stored.to(torch.promote_types(dtype or x.dtype, torch.float32)).abs()
    if order == math.inf:
        result = RULES[aten.amax.default](x.holding(sizes), dim, keepdim)
    else:
        result = _sum(x.holding(sizes**order if order else (sizes != 0).to(sizes.dtype)), dim, keepdim)
    if result is NotImplemented:
        return result
    return (result if order in (0, 1, math.inf) else result ** (1 / order)).to(dtype or x.dtype)


@_rule(aten.dist.default)
def _dist(x: Tensor, other: Tensor, order: float = 2) -> Any:
    return torch.linalg.vector_norm(x - other, order)


@_rule(aten.var.correction)
def _var(x: Entries, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    if not x.is_floating_point() or (mean := _mean(x, dim, True, dtype=torch.float64)) is NotImplemented:
        return NotImplemented
    count = math.prod(x.shape[each] for each in dim or (0, 1))
    unstored = count - _sum(x.holding(torch.ones_like(x.stored, dtype=torch.float64)), dim, keepdim)
    squares = _sum(x.holding((x.stored - at_entries(mean, x)) ** 2), dim, keepdim)
    freedom = torch.sym_max(count - (1 if correction is None else correction), 0)
    return ((squares + unstored * mean.view(squares.shape) ** 2) / freedom).to(x.dtype)


@_rule(aten.std.correction)
def _std(x: Entries, *args: Any, **kwargs: Any) -> Any:
    return variance if (variance := _var(x, *args, **kwargs)) is NotImplemented else variance.sqrt()


def _extreme(kind: str) -> Callable[..., Any]:
    def rule(x: Entries, dim: Any = None, keepdim: bool = False) -> Any:
        def reduce(rows: Entries | None) -> Tensor:
            if rows is None:
                return getattr(reduce(x), kind)()
            owners, zeros = rows.coordinates[0].long(), x.stored.new_zeros(rows.shape[0])
            best = zeros.scatter_reduce(0, owners, x.stored, kind, include_self=False)
            counts = torch.zeros_like(zeros, dtype=torch.int64).index_add(0, owners, torch.ones_like(owners))
            return best.where(counts == rows.shape[1], getattr(torch.stack([best, zeros]), kind)(0))

        return _reduced(x, dim, keepdim, reduce)

    return rule


RULES.update(dict.fromkeys([aten.amax.default, aten.max.default], _extreme("amax")))
RULES.update(dict.fromkeys([aten.amin.default, aten.min.default], _extreme("amin")))
