"""Matrix products."""

from collections.abc import Callable
from typing import Any

import torch

from ..graph.primitives import kiln
from ..ir.contraction import Matmul
from ..ir.dtypes import HALVES, computed_as, name_of
from ..ir.index import Axis, Index, divide_exactly, hint
from ..ir.scalar import Scalar, apply
from ..ir.tensor import Buffer, Indices, Mode, Stage, Tensor, domain, stage_of
from ..targets import Target
from .arithmetic import scaled
from .assembly import cat
from .building import elementwise, fold, keep, number, reduce, widened
from .contractions import expert_ends, leave_to_library, operands_of, require_floats, result_of
from .registry import Result, Table, Unsupported, aten
from .views import narrow, permute, reshape, transpose

lowers = Table()
_PLAIN_WORK = 1 << 15  # Multiply-adds up to which plain loops beat a call to ATen.
_NATIVE_SIDE = 32  # A thinner product is bound by memory, whatever its instructions.
_SMALL_RESULT = 64 * 64
_MAX_SUMS = 16  # In one register tile.
_PART_DEPTH, _GPU_PART_DEPTH = 1024, 128


@lowers(aten.bmm.default)
def bmm(x: Tensor, mat2: Tensor, on: Target) -> Tensor:
    (batches, rows, depth), columns = x.shape, mat2.shape[2]
    if x.dtype == torch.bool or x.dtype != mat2.dtype:
        raise Unsupported("it multiplies booleans, or operands of two types")
    if depth == 1:
        return elementwise(lambda left, right: left * right + 0, widened(x, x.dtype), widened(mat2, x.dtype))
    work = batches * rows * columns * depth
    if on.has_libraries and x.dtype.is_floating_point:
        parts = _gpu_depth_parts(rows * columns, depth, on) if batches == 1 and x.dtype == torch.float32 else 1
        return _multiply_on_gpu(x, mat2) if parts == 1 else _multiply_in_parts(x, mat2, parts, _multiply_on_gpu)
    if computed_as(x.dtype) != torch.float32 and hint(work) <= _PLAIN_WORK:
        return _multiply_plainly(x, mat2)
    require_floats(on, work if min(hint(rows), hint(columns)) >= _NATIVE_SIDE else 0, x)
    parts = _depth_parts(batches * rows * columns, depth)
    return _multiply(x, mat2) if parts == 1 else _multiply_in_parts(x, mat2, parts, _multiply)


def _multiply_on_gpu(left: Tensor, right: Tensor) -> Tensor:
    (batches, rows, depth), operands = left.shape, {"left": stage_of(left), "right": stage_of(right)}
    return result_of(Matmul(batches, rows, right.shape[2], operands, depth, dtype=left.dtype)).read()


def _multiply(left: Tensor, right: Tensor, ends: Tensor | None = None) -> Tensor:
    (batches, rows, depth), columns = left.shape, right.shape[2]
    problem = Matmul(batches, rows, columns, operands_of(left=left, right=right) | expert_ends(ends), depth)
    if left.dtype in HALVES:
        problem.routine, problem.half = f"matmul_{name_of(left.dtype)}", left.dtype
    problem.experts = right.shape[0] if ends else 0
    return result_of(problem).read()


@lowers(kiln.grouped_mm.default)
def grouped_mm(x: Tensor, weight: Tensor, ends: Tensor, out: Result, on: Target) -> Tensor:
    leave_to_library(on, "cuBLAS")
    return reshape(_multiply(reshape(x, (1, *x.shape)), weight, ends), out.shape)


def _depth_parts(results: Index, depth: Index) -> int:
    """Threads that share a small result would each read whole operands, so they share the depth instead."""
    for parts in (16, 8, 4) if hint(results) <= _SMALL_RESULT else ():
        if hint(depth) >= parts * _PART_DEPTH and (isinstance(depth, int) or divide_exactly(depth, parts)):
            return parts
    return 1


def _gpu_depth_parts(results: Index, depth: Index, on: Target) -> int:
    """Split-K: a deep product with a small result, such as a weight's gradient, has too few tiles for a GPU."""
    for parts in (64, 32, 16, 8, 4) if isinstance(results, int) and isinstance(depth, int) else ():
        fits = parts * max(hint(results), _SMALL_RESULT) <= on.workers * _SMALL_RESULT
        if fits and hint(depth) >= max(parts * _GPU_PART_DEPTH, 2 * _PART_DEPTH) and hint(depth) % (parts * 16) == 0:
            return parts
    return 1


def _multiply_in_parts(left: Tensor, right: Tensor, parts: int, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    (batches, rows, depth), columns = left.shape, right.shape[2]
    size = depth // parts

    def cut(matrices: Tensor) -> Tensor:
        return reshape(narrow(matrices, 1, 0, parts * size), (batches * parts, size, matrices.shape[2]))

    sums = multiply(transpose(cut(transpose(left, 1, 2)), 1, 2), cut(right))
    total = reshape(reduce("add", reshape(sums, (batches, parts, rows, columns)), [1]), (batches, rows, columns))
    if (rest := depth - parts * size) == 0:
        return total
    last = _multiply_plainly(narrow(left, 2, parts * size, rest), narrow(right, 1, parts * size, rest))
    return elementwise(Scalar.__add__, total, last)


def _multiply_plainly(left: Tensor, right: Tensor) -> Tensor:
    def term(at: Indices, k: Indices) -> Scalar:
        return left.at([at[0], at[1], k[0]]) * right.at([at[0], k[0], at[2]])

    return fold("add", (*left.shape[:2], right.shape[2]), lambda _: left.shape[2:], term)


@lowers(aten.mm.default)
def mm(x: Tensor, mat2: Tensor, on: Target) -> Tensor:
    return reshape(bmm(reshape(x, (1, *x.shape)), reshape(mat2, (1, *mat2.shape)), on), (x.shape[0], mat2.shape[1]))


@lowers(aten.mv)
def mv(x: Tensor, vec: Tensor, on: Target) -> Tensor:
    return reshape(mm(x, reshape(vec, (*vec.shape, 1)), on), x.shape[:1])


@lowers(aten.dot, aten.vdot)
def dot(x: Tensor, tensor: Tensor | None = None, other: Tensor | None = None) -> Tensor:
    second = tensor or other
    assert second is not None
    if x.dtype == torch.bool:
        raise Unsupported("it multiplies booleans")
    return reshape(reduce("add", elementwise(Scalar.__mul__, x, second), [0]), ())


def _added(bias: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    if computed_as(bias.dtype) != computed_as(product.dtype):
        raise Unsupported("its operands are of two types")
    if alpha == 0:
        raise Unsupported("its product is scaled by zero")
    bias_factor, factor = number(beta, product.dtype), number(alpha, product.dtype)
    if beta == 0:  # Eager then ignores the bias, NaN included.
        return elementwise(lambda value: scaled(value, factor), product)
    return elementwise(lambda value, offset: scaled(value, factor) + scaled(offset, bias_factor), product, bias)


@lowers(aten.addmm.default)
def addmm(x: Tensor, mat1: Tensor, mat2: Tensor, beta: Any, alpha: Any, on: Target) -> Tensor:
    return _added(x, mm(mat1, mat2, on), beta, alpha)


@lowers(aten.addmv)
def addmv(x: Tensor, mat: Tensor, vec: Tensor, beta: Any, alpha: Any, on: Target) -> Tensor:
    return _added(x, mv(mat, vec, on), beta, alpha)


@lowers(aten.baddbmm.default)
def baddbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any, on: Target) -> Tensor:
    return _added(x, bmm(batch1, batch2, on), beta, alpha)


@lowers(aten.addbmm.default)
def addbmm(x: Tensor, batch1: Tensor, batch2: Tensor, beta: Any, alpha: Any, on: Target) -> Tensor:
    (batches, rows, depth), columns = batch1.shape, batch2.shape[2]
    left = reshape(permute(batch1, (1, 0, 2)), (rows, batches * depth))
    return addmm(x, left, reshape(batch2, (batches * depth, columns)), beta, alpha, on)


@lowers(aten.addr.default)
def addr(x: Tensor, vec1: Tensor, vec2: Tensor, beta: Any, alpha: Any) -> Tensor:
    if vec1.dtype == torch.bool or vec1.dtype != vec2.dtype:
        raise Unsupported("it multiplies booleans, or operands of two types")
    return _added(x, elementwise(Scalar.__mul__, reshape(vec1, (*vec1.shape, 1)), vec2), beta, alpha)


@lowers(kiln.project_rows.default)
def project_rows(x: Tensor, vectors: Tensor) -> Tensor:
    (rows, depth), count = x.shape, vectors.shape[1]
    transposed = transpose(vectors, 0, 1)
    along = Buffer(transposed.shape, x.dtype, [stage_of(transposed)], strides=(depth, 1), must_store=True).read()
    return fold("add", (rows, count), lambda _: [depth], lambda at, k: x.at([at[0], *k]) * along.at([at[1], *k]))


@lowers(kiln.combine_rows.default)
def combine_rows(x: Tensor, weights: Tensor) -> Tensor:
    (rows, width), count = x.shape, weights.shape[1]
    sums = fold("add", (count, width), lambda _: [rows], lambda at, i: x.at([*i, at[1]]) * weights.at([*i, at[0]]))
    return transpose(sums, 0, 1)


@lowers(kiln.dot_rows.default)
def dot_rows(x: Tensor, matrix: Tensor, out: Result) -> Tensor:
    """Register tiling: each row of `x` and part of `matrix` has a sum of its own, and all those fuse into one loop."""
    rows, filters, x = hint(x.shape[0]), hint(matrix.shape[0]), keep(x)  # It is widened only once.
    parts = next(each for each in (4, 2, 1) if filters % each == 0 and rows * each <= _MAX_SUMS)
    shape = 1, filters // parts

    def sums(row: int, part: int) -> Tensor:
        (axes, at), k = domain(shape), Axis(x.shape[1])
        term = apply("fma", x.at([row, k]), matrix.at([part * shape[1] + at[1], k]), 0)
        stage = Stage(axes, at, term, (k,), Mode.REDUCE, "add", shares_reads=(row, part) != (0, 0))
        return Buffer(shape, torch.float32, [stage]).read()

    tiles = [sums(row, part) for row in range(rows) for part in range(parts)]
    return reshape(cat(tiles, 0, Result((len(tiles), shape[1]), out.dtype)), out.shape)
