"""Decomposes out a routine in plain loops, for a target that has no such routine. A GPU runs these well as they are."""

from dataclasses import replace

from ..ir.contraction import Matmul, Sddmm, Spmm, TileElement
from ..ir.index import Axis, Index, Lookup, dot
from ..ir.rewriting import Rewriter
from ..ir.scalar import Checked, Load, Scalar
from ..ir.tensor import Buffer, Indices, domain
from .ir import Kernel, Let, Routine, Span, Statement, Store, flatten
from .numbering import Writer


def as_plain_loops(kernel: Kernel, product: Buffer | None = None) -> list[Statement]:
    """For a matrix product, what is left to do once a library has made `product`."""
    if kernel.routine is None:
        return kernel.body
    writer, problem = Writer(), kernel.routine.contraction
    axes, at = domain((problem.batches, problem.rows, problem.columns))
    match problem:
        case Matmul() if product and product.strides:
            with writer.loops(axes, Span.PARALLEL):
                _finish(writer, kernel, at, Load(product, (dot(at, product.strides),)))
        case Sddmm():
            with writer.loops(axes, Span.PARALLEL):
                _sample(writer, kernel, at[2])
        case Spmm():
            with writer.loops(_axes_among(at[1]), Span.PARALLEL):
                _multiply_row(writer, kernel, problem, at)
        case _:
            raise TypeError(problem)
    return writer.body


def _axes_among(index: Index) -> list[Axis]:
    return [index] if isinstance(index, Axis) else []


def _element(routine: Routine, name: str, row: Index, column: Index) -> Scalar:
    operand = routine.operands[name]
    return Load(operand.buffer, (operand.start + dot((row, column), operand.strides),))


def _gathered(writer: Writer, routine: Routine, name: str, positions: str, entry: Index, column: Index) -> Scalar:
    """An element of the row that a list of positions names for this entry."""
    row = routine.contraction.operands[name].indices[1]
    if isinstance(row, Axis):
        row = Lookup(writer.value(_element(routine, positions, 0, entry)), row.extent)
    return _element(routine, name, row, column)


def _sample(writer: Writer, kernel: Kernel, entry: Index) -> None:
    routine = kernel.routine
    assert routine and isinstance(routine.contraction, Sddmm)
    total, k = writer.accumulator("add", routine.contraction.dtype), Axis(routine.contraction.shared)
    with writer.loops([k], Span.WHOLE, [total]):
        left = _gathered(writer, routine, "left", "rows", entry, k)
        writer.update(total, writer.value(left * _gathered(writer, routine, "right", "columns", entry, k)))
    writer.expose(total)
    _finish(writer, kernel, (0, 0, entry), total)


def _multiply_row(writer: Writer, kernel: Kernel, problem: Spmm, at: Indices) -> None:
    """With a prologue this is the outer product: the row's values are made first, and found in cache."""
    routine, (_, row, column) = kernel.routine, at
    assert routine is not None
    start, end = (_element(routine, "starts", 0, row + step) for step in (0, 1))
    first, count = (Lookup(writer.value(value), problem.entries + 1) for value in (start, end - start))
    if kernel.prologue:
        with writer.loops([entry := Axis(count)], Span.WHOLE):
            _sample(writer, kernel.prologue, first + entry)
    with writer.loops(_axes_among(column), Span.WHOLE):
        total = writer.accumulator("add", problem.dtype)
        with writer.loops([entry := Axis(count)], Span.WHOLE, [total]):
            dense = _gathered(writer, routine, "dense", "columns", first + entry, column)
            writer.update(total, writer.value(_element(routine, "values", 0, first + entry) * dense))
        writer.expose(total)
        _finish(writer, kernel, at, total)


def _finish(writer: Writer, kernel: Kernel, at: Indices, result: Scalar) -> None:
    """Writes the kernel's epilogue for one element of the result."""
    assert kernel.routine is not None
    places = {axis: index for axis, index in zip(kernel.routine.tile, at) if isinstance(axis, Axis)}
    rewriter = Rewriter(places, lambda node: writer.number(result if isinstance(node, TileElement) else node))
    for statement in flatten(kernel.body):
        if isinstance(statement, Let) and isinstance(statement.value, Checked):
            rewriter.scalar(statement.value)
        elif isinstance(statement, Store):
            offset, value = rewriter.index(statement.offset), rewriter.scalar(statement.value)
            writer.store(replace(statement, offset=offset, value=value))
