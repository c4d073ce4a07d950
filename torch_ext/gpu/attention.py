"""Attention, FlexAttention and its gradients. A program takes some rows of one head, and walks the keys they see."""

import contextlib
from collections.abc import Container, Iterator

from ..ir.contraction import FlexAttention
from ..ir.index import Axis, Index, hint
from ..ir.tensor import Buffer
from ..loops.ir import Kernel, Store, flatten
from ..runtime.gpu.records import Shape
from ..runtime.gpu.shapes import attention_shapes, tile_side
from .code import Parameters, Term
from .levels import Block
from .routines import RoutineWriter
from .statements import Statements
from .syntax import to_memory


class AttentionWriter(RoutineWriter):
    def __init__(self, kernel: Kernel, parameters: Parameters, private: Container[Buffer]) -> None:
        assert kernel.routine and kernel.prologue and isinstance(kernel.routine.contraction, FlexAttention)
        self.problem, self.scoring = kernel.routine.contraction, kernel.prologue
        self.rows = Block("grid", Axis(self.problem.rows), self.problem.rows, None)
        self.keys = Block("loop", Axis(self.problem.keys), self.problem.keys, self.rows)
        self.columns = Block("whole", Axis(self.problem.columns), self.problem.columns, self.rows)
        super().__init__(kernel, parameters, private, [self.rows, self.keys, self.columns])

    @property
    def batches(self) -> Index:
        return self.problem.batches

    @property
    def shapes(self) -> list[Shape]:
        problem = self.problem
        features = sum(tile_side(hint(each)) for each in (problem.features, problem.second_features) if each)
        blocks = hint(problem.query_block), hint(problem.key_block)
        return attention_shapes(blocks, features, hint(problem.columns), problem.dtype.itemsize)

    def write(self) -> Statements:
        problem, code, indices = self.problem, self.code, self.indices
        height = self.text(problem.rows)
        code.add(f"batch, top, left = tile_of(tl.program_id(0).to(INDEX), {height}, 1, B0, 1)")
        indices.open(self.rows, f"top + {indices.lanes(self.rows)}")
        indices.open(self.columns, f"{indices.lanes(self.columns)}.to(INDEX)")
        depths = {"": problem.features} | ({"second_": problem.second_features} if problem.second_features else {})
        for prefix, depth in depths.items():
            code.add(f"{prefix}query = {self.load(f'{prefix}query', ('top', 'B0', problem.rows), _whole(depth))}")
        code.add("tile = tl.full([B0, B2], 0, tl.float32)")
        if problem.normalizes:
            code.add('peak, total = tl.full([B0, 1], float("-inf"), tl.float32), tl.full([B0, 1], 0, tl.float32)')
        precision = ", PRECISION" * ("blocks" in self.operands)  # Eager's attention does not follow the TF32 setting.
        with self.seen_keys():
            some_keys = "start", "B1", problem.keys
            for prefix, depth in depths.items():
                key = f"tl.trans({self.load(f'{prefix}key', some_keys, _whole(depth))})"
                zeros = "tl.full([B0, B1], 0, tl.float32)"
                code.add(f"{prefix}scores = multiply_add({prefix}query, {key}, {zeros}{precision})")
            self.weigh()
            value = self.load("value", some_keys, ("0", "B2", problem.columns))
            code.add(f"tile = multiply_add({to_memory('weights', problem.dtype)}, {value}, tile{precision})")
        if problem.normalizes:
            self.normalize()
        return self.statements(self.kernel, "tile", (self.rows, self.columns))

    @contextlib.contextmanager
    def seen_keys(self) -> Iterator[None]:
        """A tile lies within one block of the mask."""
        problem, length = self.problem, self.text(self.problem.keys)
        end = f"tl.minimum(top + B0, {length})" if problem.causal else length
        with self.code.loop(f"for start in range(0, {end}, B1):"), contextlib.ExitStack() as scope:
            if "blocks" in self.operands:
                row = self.axis(f"top // {problem.query_block}", problem.rows)
                key = self.axis(f"start // {problem.key_block}", problem.keys)
                scope.enter_context(self.code.loop(f"if tl.load({self.address('blocks', row, key)}) != 0:"))
            yield

    def weigh(self) -> None:
        code, indices = self.code, self.indices
        indices.open(self.keys, f"start + {indices.lanes(self.keys)}.to(INDEX)")
        statements = self.statements(self.scoring, "scores", (self.keys, self.rows))
        [result] = (statements.term(each.value) for each in flatten(self.scoring.body) if isinstance(each, Store))
        inside = indices.mask([self.rows, self.keys])
        assert inside is not None
        outside = 'float("-inf")' if self.problem.normalizes else "0.0"
        code.add(f"weights = tl.where({inside.text}, {result.text}, {outside})")
        if self.problem.normalizes:
            code.add("weights, peak, total, tile = softmax_step(weights, peak, total, tile)")

    def normalize(self) -> None:
        self.code.add("tile *= divide(tl.full([], 1, tl.float32), tl.where(total == 0, 1.0, total))")
        for side in self.problem.side_results:
            row, head = self.rows.position, Axis(self.problem.batches)
            self.indices.terms[head] = Term("batch")
            address = f"{self.parameters.name(side)} + ({self.indices.index(head * self.problem.rows + row).text})"
            value = 'tl.where(peak == float("-inf"), 0.0, peak) + libdevice.log(total)'
            self.code.add(f"tl.store({address}, {value}, {self.indices.masks[self.rows][0].text})")


def _whole(extent: Index) -> tuple[str, str, Index]:
    return "0", str(tile_side(hint(extent))), extent
