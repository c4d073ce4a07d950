"""What a GPU kernel of ours cannot do, or would do badly."""

from collections.abc import Container, Iterable

import torch

from ..ir.dtypes import name_of
from ..ir.index import hint, product
from ..ir.operators import SPECIAL_FUNCTIONS
from ..ir.scalar import Apply
from ..ir.tensor import Buffer, Mode, Stage, Tensor, stage_of
from .registry import Unsupported

_ATOMIC = {
    "add": (torch.float32, torch.float64, torch.int32, torch.int64),
    "maximum": (torch.int32, torch.int64),  # For floats, Triton's would lose NaN.
    "minimum": (torch.int32, torch.int64),
}
_LONG_SCAN, _FEW_SCANS = 1 << 16, 64


def require_gpu_support(results: Iterable[Tensor], accepted: Container[Buffer]) -> None:
    """Looks at all that the results need, back to the buffers that were accepted earlier."""
    pending = [Buffer(result.shape, result.dtype, [stage_of(result)]) for result in results if 0 not in result.shape]
    seen: set[Buffer] = set()
    while pending:
        if (buffer := pending.pop()) not in accepted and buffer not in seen:
            seen.add(buffer)
            pending += buffer.sources()
            for stage in filter(None, (*buffer.stages, buffer.contraction.score_mod if buffer.contraction else None)):
                _require(stage, buffer.dtype)


def _require(stage: Stage, dtype: torch.dtype) -> None:
    if any(isinstance(node, Apply) and node.operator in SPECIAL_FUNCTIONS for node in stage.nodes()):
        raise Unsupported("this special function is generated for the CPU only")
    if stage.mode is Mode.ACCUMULATE and dtype not in _ATOMIC.get(stage.combine, ()):
        raise Unsupported(f"there is no atomic {stage.combine} of {name_of(dtype)}")
    if stage.overwrites and stage.inner and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("its writes may collide, and deterministic algorithms were asked for")
    rows = hint(product(axis.extent for axis in stage.axes))
    if stage.mode is Mode.SCAN and rows < _FEW_SCANS and hint(stage.inner[0].extent) > _LONG_SCAN:
        raise Unsupported("ATen spreads a few long scans over more processors")
