"""Whole kernels as C++ functions with a C interface."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ..ir.contraction import Attention, Convolution, Matmul
from ..ir.index import Axis, Index, ceil_divide
from ..ir.scalar import Constant, walk
from ..loops.ir import Kernel, Routine
from .names import Names, Parameter
from .statements import Statements, indented
from .syntax import TYPES
from .values import TILE_COLUMN, TILE_ROW, Values

_PLACEHOLDER = "KERNEL"
_ALIGNMENT = 64


@dataclass(frozen=True)
class KernelSource:
    name: str  # Made from the text, so equal kernels are built once.
    text: str
    parameters: Sequence[Parameter]


def emit_kernel(kernel: Kernel, vector_bytes: int) -> KernelSource:
    names = Names()
    body = [*_local_rows(kernel, names), *Statements(kernel, names, vector_bytes).lines()]
    entry = f"KILN_EXPORT void {_PLACEHOLDER}(const Team& team, const int64_t* arguments)"
    if kernel.routine is None:
        lines = _function(entry, body, names)
    else:
        unpack = [
            "const float* const tile_data = tile.data;",
            f"const int64_t tile_stride = tile.stride, {TILE_ROW} = tile.row, {TILE_COLUMN} = tile.column;",
            "const int64_t tile_rows = tile.rows, tile_columns = tile.columns;",
        ]
        signature = f"static void {_PLACEHOLDER}_finish(const Team& team, const int64_t* arguments, const Tile& tile)"
        lines = _function(signature, unpack + body, names)
        lines += _locators(kernel.routine, names)
        lines += _function(entry, _routine_call(kernel.routine, Values(kernel, names)), names)
    text = "\n".join(lines)
    kind = kernel.routine.contraction.routine if kernel.routine else "loops"
    name = f"{kind}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return KernelSource(name, text.replace(_PLACEHOLDER, name), list(names.parameters))


def translation_unit(kernels: Iterable[str]) -> str:
    return "\n\n".join(['#include "kernel.h"\n\nnamespace kiln {', *kernels, "}  // namespace kiln\n"])


def _function(signature: str, body: Sequence[str], names: Names) -> list[str]:
    return [f"{signature} {{", *indented([*names.declarations(), *body]), "}"]


def _local_rows(kernel: Kernel, names: Names) -> list[str]:
    lines = []
    used: Index = 0
    for buffer, length in kernel.locals.items():
        pointer = f"{TYPES[buffer.dtype]}*"
        lines.append(f"{pointer} const {names.of(buffer, 'row')} = ({pointer})(scratch + {names.index(used)});")
        used += ceil_divide(length * buffer.dtype.itemsize, _ALIGNMENT) * _ALIGNMENT
    reserve = [f"char* const scratch = (char*)team.scratch({names.index(used)});", "if (!scratch) return;"]
    return reserve + lines if lines else []


def _locators(routine: Routine, names: Names) -> list[str]:
    lines: list[str] = []
    if not isinstance(routine.contraction, Convolution):
        for name, operand in routine.operands.items():
            start = names.index(operand.start, {operand.batch: "batch"} if isinstance(operand.batch, Axis) else None)
            signature = f"static const void* {_PLACEHOLDER}_{name}(const int64_t* arguments, int64_t batch)"
            lines += _function(signature, [f"return {names.parameter(operand.buffer)} + ({start});"], names)
    return lines


def _routine_call(routine: Routine, values: Values) -> list[str]:
    problem, operands, names = routine.contraction, routine.operands, values.names

    def sizes(*indices: Index) -> str:
        return ", ".join(map(names.index, indices))

    def matrices(name: str) -> str:
        return f"{{{_PLACEHOLDER}_{name}, {sizes(*operands[name].strides)}}}" if name in operands else "{}"

    lines: list[str] = []
    match problem:
        case Matmul():
            fields = [sizes(problem.batches, problem.rows, problem.columns, problem.depth), *map(matrices, operands)]
        case Convolution():
            image, weight = operands["input"], operands["weight"]
            fields = [
                sizes(problem.batches, problem.groups, problem.input_channels, problem.rows),
                *(f"{{{sizes(*window)}}}" for window in (problem.height, problem.width)),
                values.address(image.buffer, image.start, None),
                sizes(*image.strides[:2]),
                values.address(weight.buffer, weight.start, None),
                sizes(int(weight.channels_last)),
            ]
        case Attention():
            for node in walk(problem.scale):
                lines += [] if isinstance(node, Constant) else values.let(node, None)
            fields = [
                sizes(problem.batches, problem.rows, problem.keys, problem.features, problem.columns),
                *map(matrices, ("query", "key", "value", "mask")),
                sizes(int(problem.causal)),
                values.name(problem.scale),
                next(map(names.parameter, problem.side_results), "nullptr"),
            ]
    kind = type(problem).__name__
    return [
        *lines,
        f"const {kind} problem{{",
        *indented([f"{field}," for field in fields]),
        "};",
        f"((Routine<{kind}>){names.argument(problem.routine)})(team, problem, {{{_PLACEHOLDER}_finish, arguments}});",
    ]
