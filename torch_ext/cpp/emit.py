"""Whole kernels as C++ functions with a C interface."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.index import Index, ceil_divide
from ..loops.ir import Kernel
from .calls import PROLOGUE, locators, routine_call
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
    entry = f"KILN_EXPORT void {_PLACEHOLDER}(const Team& team, const int64_t* arguments)"
    if kernel.routine is None:
        body = [*_local_rows(kernel, names), *Statements(kernel, names, vector_bytes).lines()]
        lines = _function(entry, body, names)
    else:
        lines = _callbacks(kernel.prologue, names, vector_bytes, _PLACEHOLDER + PROLOGUE) if kernel.prologue else []
        lines += _callbacks(kernel, names, vector_bytes, _PLACEHOLDER)
        lines += _function(entry, routine_call(kernel, Values(kernel, names), _PLACEHOLDER), names)
    text = "\n".join(lines)
    kind = kernel.routine_name or "loops"
    name = f"{kind}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return KernelSource(name, text.replace(_PLACEHOLDER, name), list(names.parameters))


def _callbacks(kernel: Kernel, names: Names, vector_bytes: int, prefix: str) -> list[str]:
    """The functions that a routine calls: its epilogue, and those that find its operands."""
    assert kernel.routine is not None
    body = [
        f"const auto* const tile_data = (const {TYPES[kernel.routine.contraction.dtype]}*)tile.data;",
        f"const int64_t tile_stride = tile.stride, {TILE_ROW} = tile.row, {TILE_COLUMN} = tile.column;",
        "const int64_t tile_rows = tile.rows, tile_columns = tile.columns;",
        *([] if kernel.routine.scores else _local_rows(kernel, names)),
        *Statements(kernel, names, vector_bytes).lines(),
    ]
    lines = _function(
        f"static void {prefix}_finish(const Team& team, const int64_t* arguments, const Tile& tile)", body, names
    )
    for signature, statement in locators(kernel.routine, names, prefix):
        lines += _function(signature, [statement], names)
    return lines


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
