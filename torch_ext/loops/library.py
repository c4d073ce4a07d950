"""A matrix product or convolution as a call to cuBLAS or cuDNN. For some products, that call is the whole kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.contraction import ImplicitGemm, TileElement
from ..ir.index import Index, is_size
from ..ir.scalar import Load, summands
from ..ir.tensor import Buffer, dense_strides
from ..planning.operands import StridedOperand, start_and_strides
from .ir import Kernel, Store, flatten


class Strided(NamedTuple):
    buffer: Buffer
    start: Index
    shape: Sequence[Index]
    strides: Sequence[Index]


class LibraryCall(NamedTuple):
    routine: str  # A function of `torch`.
    operands: list[Strided]
    settings: list[list[Index]]
    result: Strided | None  # None if the kernel's epilogue is still to be run.


def library_call(kernel: Kernel) -> LibraryCall:
    assert kernel.routine is not None
    problem, operands = kernel.routine.contraction, kernel.routine.operands
    if isinstance(problem, ImplicitGemm):
        windows = problem.height, problem.width
        images = _planes(operands["left"], (problem.images, *(each.input for each in windows), problem.channels))
        filters = _planes(operands["right"], (problem.columns, *problem.patch))
        settings = [[getattr(each, name) for each in windows] for name in ("stride", "padding", "dilation")]
        return LibraryCall("conv2d", [images, filters], settings, None)
    left = _operand(operands["left"], (problem.batches, problem.rows, problem.depth))
    right = _operand(operands["right"], (problem.batches, problem.depth, problem.columns))
    result, bias = _result_and_bias(kernel)
    routine = "addmm" if bias else "mm" if problem.batches == 1 else "bmm"
    return LibraryCall(routine, [*filter(None, [bias]), left, right], [], result)


def _view(buffer: Buffer, start: Index, shape: Sequence[Index], strides: Sequence[Index]) -> Strided:
    """The libraries look at the strides of dimensions of size 1, too."""
    steps = zip(shape, strides, dense_strides(shape), strict=True)
    return Strided(buffer, start, shape, [dense if size == 1 else stride for size, stride, dense in steps])


def _planes(operand: StridedOperand, shape: Sequence[Index]) -> Strided:
    """With the channels second, as ATen counts dimensions."""
    view = _view(operand.buffer, operand.start, shape, operand.strides)
    return Strided(view.buffer, view.start, *([x[0], x[3], x[1], x[2]] for x in (view.shape, view.strides)))


def _operand(operand: StridedOperand, shape: Sequence[Index]) -> Strided:
    found = start_and_strides(operand.start, (operand.batch,))
    assert found is not None
    return _matrices(operand.buffer, found[0], shape, (*found[1], *operand.strides))


def _matrices(buffer: Buffer, start: Index, shape: Sequence[Index], strides: Sequence[Index]) -> Strided:
    first = int(shape[0] == 1)
    return _view(buffer, start, shape[first:], strides[first:])


def _result_and_bias(kernel: Kernel) -> tuple[Strided | None, Strided | None]:
    assert kernel.routine is not None
    tile, problem = kernel.routine.tile, kernel.routine.contraction
    store, *others = (each for each in flatten(kernel.body) if isinstance(each, Store))
    place = start_and_strides(store.offset, tile)
    if others or kernel.may_fault or not place or not is_size(place[0]) or store.buffer.dtype != problem.dtype:
        return None, None
    result = _matrices(store.buffer, place[0], (problem.batches, problem.rows, problem.columns), place[1])
    match sorted(summands(store.value, problem.dtype), key=lambda term: isinstance(term, Load)):
        case [TileElement()]:
            return result, None
        case [TileElement(), Load() as load] if not load.inputs and load.buffer.dtype == problem.dtype and tile[0] == 0:
            place = start_and_strides(load.offset, tile)
            if place and is_size(place[0]) and place[1][1] == 0 and place[1][2] in (0, 1):
                return result, _view(load.buffer, place[0], (problem.columns,), place[1][2:])
    return None, None
