"""How a pooling window moves along one dimension: by a fixed step, or adaptively, to give a wanted size."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ..ir.index import Index, ceil_divide, divide_exactly, maximum, minimum
from ..ir.scalar import Scalar, within
from ..ir.tensor import Indices
from .registry import Unsupported


class Slide(NamedTuple):
    dim: int  # Counted from the end.
    size: Index
    width: Index
    stride: Index
    padding: Index = 0
    dilation: Index = 1

    def source(self, output: Index, tap: Index) -> Index:
        return output * self.stride + tap * self.dilation - self.padding

    def reads(self, output: Index, tap: Index) -> Scalar:
        return within(self.source(output, tap), self.size)

    def span(self, output: Index, with_padding: bool) -> Index:
        margin = self.padding if with_padding else 0
        return minimum(self.source(output, self.width), self.size + margin) - maximum(self.source(output, 0), -margin)

    @property
    def overlaps(self) -> Index:
        """The most windows that hold one element."""
        return ceil_divide(self.width, self.stride)

    def last_holding(self, source: Index) -> Index:
        return (source + self.padding) // self.stride


class Adaptive(NamedTuple):
    dim: int
    size: Index
    outputs: Index

    @property
    def width(self) -> Index:
        return ceil_divide(self.size, self.outputs) + 1

    def source(self, output: Index, tap: Index) -> Index:
        return output * self.size // self.outputs + tap

    def reads(self, output: Index, tap: Index) -> Scalar:
        return within(tap, self.span(output, False))

    def span(self, output: Index, with_padding: bool) -> Index:
        return ceil_divide((output + 1) * self.size, self.outputs) - self.source(output, 0)

    @property
    def overlaps(self) -> Index:
        return ceil_divide(self.outputs, self.size) + 1

    def last_holding(self, source: Index) -> Index:
        return ceil_divide((source + 1) * self.outputs, self.size) - 1


Window: TypeAlias = Slide | Adaptive


def slides(
    sizes: Indices, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int] = (1,)
) -> list[Window]:
    """Over the last dimensions of a tensor, which have these sizes."""
    settings = [[value] if isinstance(value, int) else value for value in (kernel, stride or kernel, padding, dilation)]
    if not all(isinstance(value, int) for values in settings for value in values):
        raise Unsupported("its window has a symbolic size")
    return [Slide(i - len(sizes), size, *(each[i % len(each)] for each in settings)) for i, size in enumerate(sizes)]


def adaptive_windows(sizes: Indices, outputs: Indices) -> list[Window]:
    windows: list[Window] = []
    for dim, size, count in zip(range(-len(sizes), 0), sizes, outputs[-len(sizes) :]):
        step = divide_exactly(size, count)
        windows.append(Adaptive(dim, size, count) if step is None else Slide(dim, size, step, step))
    return windows
