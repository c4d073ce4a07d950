"""What the lowerings of matrix products, convolutions and attention share. The C++ routines sum in float32."""

import torch

from ..ir.contraction import Contraction, TileElement
from ..ir.dtypes import HALVES, computed_as, name_of
from ..ir.index import Index, hint
from ..ir.tensor import Buffer, Stage, Tensor, stage_of
from ..targets import Target
from .building import converted
from .registry import Unsupported

_NATIVE_WORK = 1 << 24  # Multiply-adds from which half-precision instructions make up for a call to ATen.


def library_reason(library: str) -> str:
    return f"on a GPU, this is the work of {library}"


def leave_to_library(target: Target, library: str) -> None:
    if target.has_libraries:
        raise Unsupported(library_reason(library))


def require_floats(on: Target, work: Index, *operands: Tensor | None) -> None:
    """Declines the types that ATen multiplies better. `work` counts the multiply-adds that it would speed up."""
    for dtype in (operand.dtype for operand in operands if operand is not None):
        if dtype != torch.float32 and dtype not in HALVES:
            raise Unsupported(f"the tuned routine works in float32, not {name_of(dtype)}")
        if hint(work) >= _NATIVE_WORK and name_of(dtype) in on.half_products:
            raise Unsupported(f"ATen is faster at this size, with this processor's {name_of(dtype)} instructions")


def operands_of(**tensors: Tensor) -> dict[str, Stage]:
    return {name: stage_of(converted(tensor, torch.float32)) for name, tensor in tensors.items()}


def expert_ends(ends: Tensor | None) -> dict[str, Stage]:
    return {} if ends is None else {"ends": stage_of(converted(ends, torch.int32))}


def result_of(contraction: Contraction) -> Buffer:
    shape = (contraction.batches, contraction.rows, contraction.columns)
    dtype = computed_as(contraction.dtype)
    stage = stage_of(Tensor(shape, dtype, lambda at: TileElement(at[0], at[1], at[2], dtype)))
    return Buffer(shape, contraction.dtype, [stage], contraction)
