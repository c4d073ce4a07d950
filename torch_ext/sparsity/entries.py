"""What a sparse matrix holds, and what the rules need to make another."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from ..torch_compat import DISABLED_TORCH_FUNCTION, make_wrapper
from .operators import kiln, require_room
from .pattern import Pattern


class Entries(Tensor):
    """The base of `SparseMatrix`, which adds the operators."""

    stored: Tensor
    is_transposed: bool  # The pattern is that of its transpose.
    __torch_function__ = DISABLED_TORCH_FUNCTION

    def __new__(cls, stored: Tensor, pattern: Sequence[Tensor], shape: Sequence[int], is_transposed: bool) -> Any:
        return make_wrapper(cls, shape, dtype=stored.dtype, device=stored.device)

    def __init__(self, stored: Tensor, pattern: Sequence[Tensor], shape: Sequence[int], is_transposed: bool) -> None:
        self.stored, self.is_transposed = stored, is_transposed
        vars(self).update(zip(Pattern._fields, pattern))

    @property
    def pattern(self) -> Pattern:
        return Pattern(*(getattr(self, name) for name in Pattern._fields))

    @property
    def coordinates(self) -> tuple[Tensor, Tensor]:
        return self.pattern.coordinates(self.is_transposed)

    def holding(self, stored: Tensor) -> Self:
        return type(self)(stored, self.pattern, self.shape, self.is_transposed)

    def flipped(self) -> Self:
        return type(self)(self.stored, self.pattern, self.shape[::-1], not self.is_transposed)

    def is_like(self, other: "Entries") -> bool:
        return self.pattern.columns is other.pattern.columns and self.is_transposed == other.is_transposed

    def densified(self, operation: str) -> Tensor:
        if type(self.stored) is Tensor and self.stored.is_cpu:  # While tracing, it may yet be removed.
            require_room(self.shape, self.dtype, operation)
        dense = kiln.densify(self.stored, self.pattern, self.shape[::-1] if self.is_transposed else self.shape)
        return dense.t().contiguous() if self.is_transposed else dense
