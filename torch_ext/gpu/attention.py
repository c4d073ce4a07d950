"""FlexAttention and its gradients. A program takes some rows of one head, and walks the keys that the mask lists."""

from collections.abc import Container

from ..ir.contraction import FlexAttention, SecondTileElement
from ..ir.index import Axis, Index, dot, hint
from ..ir.tensor import Buffer
from ..loops.ir import Kernel, Let, Loop, Store, flatten
from ..runtime.gpu.records import Shape
from ..runtime.gpu.shapes import attention_shapes, tile_side
from .code import Code, Parameters, Term
from .indices import Indices
from .levels import Block
from .statements import Statements
from .syntax import to_memory


def shapes_for(problem: FlexAttention) -> list[Shape]:
    features = sum(tile_side(hint(each)) for each in (problem.features, problem.second_features) if each)
    blocks = hint(problem.query_block), hint(problem.key_block)
    return attention_shapes(blocks, features, hint(problem.columns), problem.dtype.itemsize)


class AttentionWriter:
    def __init__(self, kernel: Kernel, parameters: Parameters, private: Container[Buffer]) -> None:
        assert kernel.routine and kernel.prologue and isinstance(kernel.routine.contraction, FlexAttention)
        self.kernel, self.operands, self.problem = kernel, kernel.routine.operands, kernel.routine.contraction
        self.scoring, self.parameters, self.private = kernel.prologue, parameters, private
        self.rows = Block("grid", Axis(self.problem.rows), self.problem.rows, None)
        self.keys = Block("loop", Axis(self.problem.keys), self.problem.keys, self.rows)
        self.columns = Block("whole", Axis(self.problem.columns), self.problem.columns, self.rows)
        self.code = Code()
        self.indices = Indices(self.code, parameters, [self.rows, self.keys, self.columns])

    def write(self) -> Statements:
        problem, code, indices = self.problem, self.code, self.indices
        height, length = indices.index(problem.rows).text, indices.index(problem.keys).text
        code.add(f"batch, top, left = tile_of(tl.program_id(0).to(INDEX), {height}, 1, B0, 1)")
        indices.open(self.rows, f"top + {indices.lanes(self.rows)}")
        indices.open(self.columns, f"{indices.lanes(self.columns)}.to(INDEX)")
        depths = {"": problem.features} | ({"second_": problem.second_features} if problem.second_features else {})
        for prefix, depth in depths.items():
            code.add(f"{prefix}query = {self.load(f'{prefix}query', ('top', 'B0', problem.rows), _whole(depth))}")
        code.add("tile = tl.full([B0, B2], 0, tl.float32)")
        if problem.normalizes:
            code.add('peak, total = tl.full([B0, 1], float("-inf"), tl.float32), tl.full([B0, 1], 0, tl.float32)')
        with code.loop(f"for start in range(0, {length}, B1):"), code.loop(f"if {self.is_listed()} != 0:"):
            some_keys = "start", "B1", problem.keys
            for prefix, depth in depths.items():
                key = f"tl.trans({self.load(f'{prefix}key', some_keys, _whole(depth))})"
                zeros = "tl.full([B0, B1], 0, tl.float32)"
                code.add(f"{prefix}scores = multiply_add({prefix}query, {key}, {zeros}, PRECISION)")
            self.weigh()
            value = self.load("value", some_keys, ("0", "B2", problem.columns))
            code.add(f"tile = multiply_add({to_memory('weights', problem.dtype)}, {value}, tile, PRECISION)")
        if problem.normalizes:
            self.normalize()
        return self.statements(self.kernel, "tile", self.rows, self.columns)

    def address(self, name: str, *places: tuple[str, Index]) -> str:
        """Each place is the text of a position along one dimension, and that dimension's extent."""
        operand, axes = self.operands[name], [Axis(extent) for _, extent in places]
        self.indices.terms |= {axis: Term(f"({text})") for axis, (text, _) in zip(axes, places)}
        if isinstance(operand.batch, Axis):
            self.indices.terms[operand.batch] = Term("batch")
        offset = self.indices.index(operand.start + dot(axes, operand.strides)).text
        return f"{self.parameters.name(operand.buffer)} + ({offset})"

    def load(self, name: str, *sides: tuple[str, str, Index]) -> str:
        """Each side has a start, a length and an extent, past which there are zeros."""
        lanes = [f"{start} + tl.arange(0, {size})[{at}].to(INDEX)" for (start, size, _), at in zip(sides, _ALONG)]
        places = [(text, extent) for text, (_, _, extent) in zip(lanes, sides)]
        mask = " & ".join(f"({text} < {self.indices.index(extent).text})" for text, extent in places)
        spread = f"tl.full([{sides[0][1]}, {sides[1][1]}], 0, INDEX)"
        return f"tl.load({self.address(name, *places)} + {spread}, {mask}, other=0.0)"

    def is_listed(self) -> str:
        """A tile lies within one block of the mask."""
        problem = self.problem
        places = (f"top // {problem.query_block}", problem.rows), (f"start // {problem.key_block}", problem.keys)
        return f"tl.load({self.address('blocks', *places)})"

    def weigh(self) -> None:
        code, indices = self.code, self.indices
        indices.open(self.keys, f"start + {indices.lanes(self.keys)}.to(INDEX)")
        statements = self.statements(self.scoring, "scores", self.keys, self.rows)
        [result] = (statements.term(each.value) for each in flatten(self.scoring.body) if isinstance(each, Store))
        inside = indices.mask([self.rows, self.keys])
        assert inside is not None
        outside = 'float("-inf")' if self.problem.normalizes else "0.0"
        code.add(f"weights = tl.where({inside.text}, {result.text}, {outside})")
        if self.problem.normalizes:
            code.add("weights, peak, total, tile = softmax_step(weights, peak, total, tile)")

    def normalize(self) -> None:
        self.code.add("tile = divide(tile, tl.where(total == 0, 1.0, total))")
        for side in self.problem.side_results:
            row, head = self.rows.position, Axis(self.problem.batches)
            self.indices.terms[head] = Term("batch")
            address = f"{self.parameters.name(side)} + ({self.indices.index(head * self.problem.rows + row).text})"
            value = 'tl.where(peak == float("-inf"), 0.0, peak) + libdevice.log(total)'
            self.code.add(f"tl.store({address}, {value}, {self.indices.masks[self.rows][0].text})")

    def statements(self, kernel: Kernel, tile: str, *sides: Block) -> Statements:
        """Writes the body of the kernel, or of its scoring, whose tile's rows and columns run along `sides`."""
        assert kernel.routine is not None
        statements = Statements(self.indices, self.private)
        statements.open, statements.tile = sorted(sides, key=self.indices.blocks.index), Term(tile, frozenset(sides))
        places = Term("batch"), *(self.indices.terms[side.position] for side in sides)
        self.indices.terms |= {axis: at for axis, at in zip(kernel.routine.tile, places) if isinstance(axis, Axis)}
        for each in flatten(kernel.body):
            if isinstance(each, Let) and isinstance(each.value, SecondTileElement):
                statements.terms[each.value] = Term("second_scores", frozenset(sides))
            elif not isinstance(each, Loop) and not (isinstance(each, Store) and each.buffer is kernel.routine.scores):
                statements.write([each])
        return statements


_ALONG = ":, None", "None, :"


def _whole(extent: Index) -> tuple[str, str, Index]:
    return "0", str(tile_side(hint(extent))), extent
