"""Checks the rules that emitters rely on."""

from collections.abc import Sequence

from ..ir.dtypes import computed_as
from ..ir.index import Axis, Index, axes_of
from ..ir.scalar import Constant, Read, Scalar
from .ir import Accumulator, Kernel, Let, Loop, Span, Statement, Store, Update, used_by
from .text import format_kernel


class InvalidKernel(AssertionError):
    """A fault in the compiler."""


def verify_kernel(kernel: Kernel) -> None:
    def require(condition: bool, rule: str) -> None:
        if not condition:
            raise InvalidKernel(f"{rule}:\n{format_kernel(kernel)}")

    def visit(body: Sequence[Statement], known: set[Scalar | Axis], in_lanes: bool, may_be_parallel: bool) -> None:
        for statement in body:
            needed = [value for value in used_by(statement) if not isinstance(value, Constant)]
            indices: Sequence[Index] = ()
            match statement:
                case Let(value):
                    require(not isinstance(value, Read | Accumulator), "a value has no place in the loop IR")
                    indices = value.indices
                case Update(accumulator, value):
                    require(value.dtype == accumulator.dtype, "an accumulator gets a value of another type")
                    needed.append(accumulator)
                case Store(buffer, offset, value):
                    require(value.dtype == computed_as(buffer.dtype), "a buffer gets a value of another type")
                    indices = (offset,)
                case Loop(axis):
                    indices = (axis.extent,)
            require(known.issuperset(needed), "a value is used where it is not defined")
            require(all(axes_of(index) <= known for index in indices), "an axis is used outside its loop")
            if isinstance(statement, Let):
                known.add(statement.value)
            elif isinstance(statement, Loop):
                is_parallel = statement.span is Span.PARALLEL
                require(not (statement.lanes and in_lanes), "lanes are nested")
                require(
                    not is_parallel or (may_be_parallel and statement is body[-1]), "a parallel loop is not outermost"
                )
                known.update(statement.accumulators)
                visit(statement.body, known | {statement.axis}, in_lanes or statement.lanes, is_parallel)

    visit(kernel.body, set(), in_lanes=False, may_be_parallel=True)
