"""Our own matrix product, which finishes each tile with the kernel's epilogue while that is in registers."""

from collections.abc import Container

from ..ir.index import Axis, dot
from ..ir.tensor import Buffer
from ..loops.ir import Kernel, Loop, flatten
from .code import Code, Parameters, Term
from .indices import Indices
from .levels import Block
from .statements import Statements


def write_matmul(kernel: Kernel, parameters: Parameters, private: Container[Buffer]) -> Statements:
    assert kernel.routine is not None
    problem, code = kernel.routine.contraction, Code()
    rows = Block("grid", Axis(problem.rows), problem.rows, None)
    columns = Block("grid", Axis(problem.columns), problem.columns, rows)
    indices = Indices(code, parameters, [rows, columns])
    indices.blocks.append(Block("loop", Axis(problem.depth), problem.depth, columns))
    height, width, depth = (indices.index(block.position.extent).text for block in indices.blocks)

    code.add(f"batch, top, left = tile_of(tl.program_id(0).to(INDEX), {height}, {width}, B0, B1)")
    indices.open(rows, f"top + {indices.lanes(rows)}")
    indices.open(columns, f"left + {indices.lanes(columns)}")
    code.add("tile = tl.full([B0, B1], 0, tl.float32)")
    with code.loop(f"for start in range(0, {depth}, B2):"):
        code.add("k = start + tl.arange(0, B2).to(INDEX)")
        factors = []
        for name, side, along in ("left", rows, "k[None, :]"), ("right", columns, "k[:, None]"):
            operand, k = kernel.routine.operands[name], Axis(problem.depth)
            indices.terms[k] = Term(along)
            if isinstance(operand.batch, Axis):
                indices.terms[operand.batch] = Term("batch")
            at = (side.position, k) if side is rows else (k, side.position)
            offset = indices.index(operand.start + dot(at, operand.strides)).text
            shape = "[B0, B2]" if side is rows else "[B2, B1]"
            address = f"{parameters.name(operand.buffer)} + ({offset}) + tl.full({shape}, 0, INDEX)"
            mask = f"{indices.masks[side][0].text} & ({along} < {depth})"
            factors.append(code.assign(f"tl.load({address}, {mask}, other=0.0)", frozenset()).text)
        code.add(f"tile = multiply_add({', '.join(factors)}, tile, PRECISION)")

    statements = Statements(indices, private)
    statements.open, statements.tile = [rows, columns], Term("tile", frozenset([rows, columns]))
    places = Term("batch"), indices.terms[rows.position], indices.terms[columns.position]
    indices.terms |= {axis: place for axis, place in zip(kernel.routine.tile, places) if isinstance(axis, Axis)}
    statements.write([each for each in flatten(kernel.body) if not isinstance(each, Loop)])
    return statements
