"""What the writers of products and of attention share: addresses of operands, and an epilogue on a tile."""

from collections.abc import Container, Sequence

from ..ir.contraction import SecondTileElement
from ..ir.index import Axis, Index, dot
from ..ir.tensor import Buffer
from ..loops.ir import Kernel, Let, Loop, Store, flatten
from .code import Code, Parameters, Term
from .indices import Indices
from .levels import Block
from .statements import Statements

ALONG = ":, None", "None, :"


class RoutineWriter:
    def __init__(
        self, kernel: Kernel, parameters: Parameters, private: Container[Buffer], blocks: Sequence[Block]
    ) -> None:
        assert kernel.routine is not None
        self.kernel, self.operands, self.parameters, self.private = kernel, kernel.routine.operands, parameters, private
        self.code = Code()
        self.indices = Indices(self.code, parameters, blocks)

    def text(self, index: Index) -> str:
        return self.indices.index(index).text

    def axis(self, text: str, extent: Index) -> Axis:
        """One that stands for a value of the generated code."""
        self.indices.terms[axis := Axis(extent)] = Term(text if text.isidentifier() else f"({text})")
        return axis

    def address(self, name: str, *at: Index, batch: str = "batch") -> str:
        operand = self.operands[name]
        if isinstance(operand.batch, Axis):
            self.indices.terms[operand.batch] = Term(batch)
        return f"{self.parameters.name(operand.buffer)} + ({self.text(operand.start + dot(at, operand.strides))})"

    def load(self, name: str, *sides: tuple[str, str, Index], batch: str = "batch") -> str:
        """Each side has a start, a length and an extent, past which there are zeros."""
        at = [
            self.axis(f"{start} + tl.arange(0, {size})[{along}].to(INDEX)", extent)
            for (start, size, extent), along in zip(sides, ALONG)
        ]
        mask = " & ".join(f"({self.text(axis)} < {self.text(axis.extent)})" for axis in at)
        spread = f"tl.full([{sides[0][1]}, {sides[1][1]}], 0, INDEX)"
        return f"tl.load({self.address(name, *at, batch=batch)} + {spread}, {mask}, other=0.0)"

    def statements(self, kernel: Kernel, tile: str, sides: Sequence[Block], places: Sequence[Term] = ()) -> Statements:
        """Writes a kernel's body for a tile that runs along `sides`. `places` are its batch, row and column."""
        assert kernel.routine is not None
        statements = Statements(self.indices, self.private)
        statements.open, statements.tile = sorted(sides, key=self.indices.blocks.index), Term(tile, frozenset(sides))
        places = places or (Term("batch"), *(self.indices.terms[side.position] for side in sides))
        self.indices.terms |= {axis: at for axis, at in zip(kernel.routine.tile, places) if isinstance(axis, Axis)}
        for each in flatten(kernel.body):
            if isinstance(each, Let) and isinstance(each.value, SecondTileElement):
                statements.terms[each.value] = Term("second_scores", frozenset(sides))
            elif not isinstance(each, Loop) and not (isinstance(each, Store) and each.buffer is kernel.routine.scores):
                statements.write([each])
        return statements
