"""Our own matrix product and implicit-GEMM convolution, which finish each tile while it is in registers.

Tensor cores take no float32. So each such operand is split into three bfloat16 pieces: see `prelude.multiply_pieces`.
"""

import contextlib
from collections.abc import Container, Iterator

import torch

from ..ir.contraction import ImplicitGemm, Matmul
from ..ir.index import Axis, Index, ceil_divide, hint
from ..ir.tensor import Buffer, dense_strides, unflatten
from ..loops.ir import Kernel
from .code import Parameters
from .levels import Block
from .routines import RoutineWriter
from .statements import Statements
from .syntax import from_memory

_ROWS_TO_PACK_FOR = 512  # With fewer, few tiles would split the same elements.
_MAX_PACKED = 1 << 25  # Elements of an operand, since each call takes memory for its pieces.
_DEPTH_STEP = 16  # Packed columns start at whole vectors.


def packed_buffer(kernel: Kernel) -> Buffer | None:
    """[piece, column, depth], if the right operand is worth a pass that splits it or puts its depth in order."""
    assert kernel.routine is not None
    problem, operands = kernel.routine.contraction, kernel.routine.operands
    is_split = problem.dtype == torch.float32
    gains = is_split and problem.batches == 1 and hint(problem.rows) >= _ROWS_TO_PACK_FOR
    if isinstance(problem, ImplicitGemm):
        gains |= operands["right"].strides[3] not in (0, 1)
    if not gains or hint(problem.columns * problem.depth) > _MAX_PACKED:
        return None
    shape = 3 if is_split else 1, problem.columns, ceil_divide(problem.depth, _DEPTH_STEP) * _DEPTH_STEP
    return Buffer(shape, torch.bfloat16 if is_split else problem.dtype, strides=dense_strides(shape))


class _ProductWriter(RoutineWriter):
    problem: Matmul

    def right(self, k: Axis, column: Axis, shape: str) -> str:
        """A tile of the right operand as it lies."""
        at: list[Index] = [k, column]
        if isinstance(problem := self.problem, ImplicitGemm):
            at = [column, *unflatten(k, problem.patch)]
        inside = f"({self.text(column)} < {self.text(problem.columns)}) & ({self.text(k)} < {self.text(problem.depth)})"
        return f"tl.load({self.address('right', *at)} + tl.full({shape}, 0, INDEX), {inside}, other=0.0)"

    def packed_at(self, packed: Buffer, k: Axis, column: Axis) -> tuple[list[str], str]:
        """The addresses of a tile of each piece, and their mask."""
        pieces, columns, depth = packed.shape
        offsets = ((piece * columns + column) * depth + k for piece in range(hint(pieces)))
        inside = f"({self.text(column)} < {self.text(columns)}) & ({self.text(k)} < {self.text(depth)})"
        return [f"{self.parameters.name(packed)} + ({self.text(offset)})" for offset in offsets], inside


class PackWriter(_ProductWriter):
    def __init__(self, kernel: Kernel, parameters: Parameters, packed: Buffer) -> None:
        assert kernel.routine and isinstance(kernel.routine.contraction, Matmul)
        self.problem, self.packed = kernel.routine.contraction, packed
        _, columns, depth = packed.shape
        is_filter = isinstance(self.problem, ImplicitGemm)  # One program reads all its taps, which share cache lines.
        is_transposed = not is_filter and kernel.routine.operands["right"].strides[1] == 1
        self.columns = Block("grid", Axis(columns), columns, None, is_transposed)
        self.depth = Block("loop" if is_filter else "grid", Axis(depth), depth, self.columns, is_contiguous=True)
        super().__init__(kernel, parameters, (), [self.columns, self.depth])

    def write(self) -> Statements:
        statements, at = Statements(self.indices, ()), (self.depth.position, self.columns.position)
        with statements.entered(self.columns), statements.entered(self.depth):
            addresses, inside = self.packed_at(self.packed, *at)
            tile = self.right(*at, "[B0, B1]")
            self.code.add(f"pieces = split({tile})" if len(addresses) > 1 else f"pieces = ({tile},)")
            for number, address in enumerate(addresses):
                self.code.add(f"tl.store({address}, pieces[{number}], {inside})")
        return statements


class MatmulWriter(_ProductWriter):
    def __init__(
        self, kernel: Kernel, parameters: Parameters, private: Container[Buffer], packed: Buffer | None
    ) -> None:
        assert kernel.routine and isinstance(kernel.routine.contraction, Matmul)
        self.problem, self.packed = kernel.routine.contraction, packed
        self.rows = Block("grid", Axis(self.problem.rows), self.problem.rows, None)
        self.columns = Block("grid", Axis(self.problem.columns), self.problem.columns, self.rows)
        super().__init__(kernel, parameters, private, [self.rows, self.columns])
        is_along = self.operands["right"].strides[-1 if isinstance(self.problem, ImplicitGemm) else 0] == 1
        self.indices.blocks.append(Block("loop", Axis(self.problem.depth), self.problem.depth, self.columns, is_along))

    def write(self) -> Statements:
        code, indices = self.code, self.indices
        height, width = map(self.text, (self.problem.rows, self.problem.columns))
        code.add(f"batch, top, left = tile_of(tl.program_id(0).to(INDEX), {height}, {width}, B0, B1)")
        indices.open(self.rows, f"top + {indices.lanes(self.rows)}")
        indices.open(self.columns, f"left + {indices.lanes(self.columns)}")
        if self.packed:
            self.multiply_tiles()
        else:
            with code.loop("if B0 == 1:"):
                self.multiply_row()
            with code.loop("else:"):
                self.multiply_tiles()
        return self.statements(self.kernel, "tile", (self.rows, self.columns))

    @contextlib.contextmanager
    def along_depth(self) -> Iterator[tuple[Axis, Axis]]:
        """A step's part of the depth, as a row and as a column."""
        depth = self.problem.depth
        with self.code.loop(f"for start in range(0, {self.text(depth)}, B2):"):
            self.code.add("k = start + tl.arange(0, B2).to(INDEX)")
            yield self.axis("k[None, :]", depth), self.axis("k[:, None]", depth)

    def multiply_row(self) -> None:
        """GEMV: it is bound by memory, so it wants many small programs."""
        self.code.add("sums = tl.full([B2, B1], 0, tl.float32)")
        with self.along_depth() as (_, down):
            factors = self.left(down, "[B2, 1]"), self.right(down, self.columns.position, "[B2, B1]")
            self.code.add(f"sums += {' * '.join(from_memory(each, self.problem.dtype) for each in factors)}")
        self.code.add("tile = reduce(sums, 0, add, keep_dims=True)")

    def multiply_tiles(self) -> None:
        code, is_split = self.code, self.problem.dtype == torch.float32
        code.add("tile = tl.full([B0, B1], 0, tl.float32)")
        with self.along_depth() as (across, down):
            code.add(f"factor = {self.left(across, '[B0, B2]')}")
            if self.packed:
                addresses, inside = self.packed_at(self.packed, down, self.columns.position)
                code.add(f"pieces = ({''.join(f'tl.load({each}, {inside}, other=0.0), ' for each in addresses)})")
            else:
                tile = self.right(down, self.columns.position, "[B2, B1]")
                code.add(f"pieces = split({tile})" if is_split else f"pieces = ({tile},)")
            step = "multiply_pieces(split(factor), pieces" if is_split else "multiply_add(factor, pieces[0]"
            code.add(f"tile = {step}, tile)")

    def left(self, k: Axis, shape: str) -> str:
        problem, row = self.problem, self.rows.position
        at: list[Index] = [row, k]
        masks = [self.indices.masks[self.rows][0].text, f"({self.text(k)} < {self.text(problem.depth)})"]
        if isinstance(problem, ImplicitGemm):
            windows = problem.height, problem.width
            image, *pixel = unflatten(row, (problem.images, *(each.output for each in windows)))
            *taps, channel = unflatten(k, problem.patch)
            places = [
                y * each.stride - each.padding + tap * each.dilation for each, y, tap in zip(windows, pixel, taps)
            ]
            at = [image, *places, channel]
            for window, place in zip(windows, places):
                if window.padding != 0:
                    masks.append(f"({self.text(place)} >= 0) & ({self.text(place)} < {self.text(window.input)})")
        address = f"{self.address('left', *at)} + tl.full({shape}, 0, INDEX)"
        return f"tl.load({address}, {' & '.join(masks)}, other=0.0)"
