"""Operations that stay whole, because a tuned routine runs them far faster than fused loops can."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch

from .index import Index, ceil_divide, product
from .scalar import Scalar
from .tensor import Buffer, Stage

_GATHERED = 4  # The cost of a multiply-add whose operand comes from anywhere in memory.


class TileElement(Scalar):
    """The routine's result at (batch, row, column), while its tile is still in cache."""

    def __init__(self, batch: Index, row: Index, column: Index, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype, indices=(batch, row, column))


@dataclass(eq=False)
class Contraction:
    """Its result is a batch of matrices. Each operand is a stage that says where its elements come from."""

    routine: ClassVar[str]
    batches: Index
    rows: Index
    columns: Index
    operands: dict[str, Stage]
    side_results: list[Buffer] = field(default_factory=list, kw_only=True)  # Dense; the routine writes them itself.
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)  # Of the operands and the result, in memory.

    def stored_as(self, element: torch.dtype) -> torch.dtype:
        """The type in which the routine reads an operand, whose elements are computed as `element`."""
        return self.dtype if element.is_floating_point else element

    @property
    def depth(self) -> Index:
        """Multiply-adds for each element of the result."""
        raise NotImplementedError

    @property
    def work(self) -> Index:
        return product((self.batches, self.rows, self.columns, self.depth))


@dataclass(eq=False)
class Matmul(Contraction):
    """Operands `left` [batch, row, depth] and `right` [batch, depth, column]."""

    routine = "matmul"
    shared: Index

    @property
    def depth(self) -> Index:
        return self.shared


@dataclass(eq=False)
class Transposition(Contraction):
    """Its operand `source` [batch, row, column] as it is, but turned in registers where its columns are contiguous."""

    routine = "transposition"

    @property
    def depth(self) -> Index:
        return 1


@dataclass(eq=False)
class SampledProduct(Contraction):
    """`left @ right.T` at the entries that `rows` and `columns` list. The result is one row."""

    routine = "sampled_product"
    shared: Index
    dense_elements: Index  # They tell the routine whether its operands fit in a cache.

    @property
    def depth(self) -> Index:
        return self.shared * _GATHERED


@dataclass(eq=False)
class SparseProduct(Contraction):
    """The CSR matrix of `values`, `starts` and `columns`, times `dense`."""

    routine = "sparse_product"
    entries: Index
    dense_elements: Index

    @property
    def work(self) -> Index:
        return (self.entries + self.rows) * self.columns * _GATHERED


class Window(NamedTuple):
    input: Index
    output: Index
    kernel: Index
    stride: Index
    padding: Index
    dilation: Index


@dataclass(eq=False)
class Convolution(Contraction):
    """Operands `input` [image, channel, y, x] and `weight` [output channel, channel, y, x].

    The result has a row for each output channel and a column for each pixel.
    """

    routine = "convolution"
    groups: Index
    input_channels: Index
    height: Window
    width: Window

    @property
    def depth(self) -> Index:
        return self.input_channels // self.groups * self.height.kernel * self.width.kernel


@dataclass(eq=False)
class PackedConvolution(Contraction):
    """Operands `input` [image, y, x, channel] and `weight`, as graph/packing.py lays it out.

    The result has a row for each pixel of all images, and a column for each output channel.
    """

    routine = "packed_convolution"
    images: Index
    groups: Index
    input_channels: Index
    height: Window
    width: Window
    tactic: tuple[int, ...] = (0, 0, 0)  # Winograd's side, the tile's vectors and the parts of the rows.
    padding: int = 0  # The word that stands for zeros.
    input_type: ClassVar[torch.dtype] = torch.float32

    @property
    def per_word(self) -> int:
        return 4 // self.input_type.itemsize

    def stored_as(self, element: torch.dtype) -> torch.dtype:
        return self.input_type if element.is_floating_point else element

    @property
    def depth(self) -> Index:
        return self.input_channels // self.groups * self.height.kernel * self.width.kernel


class PackedDepthwise(PackedConvolution):
    routine = "packed_depthwise"


class Winograd(PackedConvolution):
    routine = "winograd"


class Int8Convolution(PackedConvolution):
    routine, input_type = "int8_convolution", torch.uint8


class Int8Weights(PackedConvolution):
    routine = "int8_weights"


class BFloat16Convolution(PackedConvolution):
    routine, input_type = "bfloat16_convolution", torch.bfloat16


@dataclass(eq=False)
class WeightGradient(Contraction):
    """Of a convolution. Operands `input` and `gradient`, each [image, channel, y, x].

    The result has a row for each output channel. Each batch is the sum over one share of all output pixels.
    """

    routine = "weight_gradient"
    images: Index
    groups: Index
    input_channels: Index
    height: Window
    width: Window

    @property
    def depth(self) -> Index:
        return ceil_divide(self.images * self.height.output * self.width.output, self.batches)


@dataclass(eq=False)
class Attention(Contraction):
    """Operands `query`, `key`, `value` and perhaps `mask`, each [head, position, feature].

    A side result, if there is one, is the log-sum-exp of each row of scores.
    """

    routine = "attention"
    keys: Index
    features: Index
    causal: bool
    scale: Scalar

    @property
    def depth(self) -> Index:
        return self.keys * 2


@dataclass(eq=False)
class AttentionGradient(Attention):
    """Takes the attention's `output`, `gradient` and `logsumexp` too. The result is the gradient of the query.

    The other two gradients are side results, each [batch, key, head, feature].
    """

    routine = "attention_gradient"
    heads: Index
    key_gradient: Buffer = field(init=False)
    value_gradient: Buffer = field(init=False)

    @property
    def depth(self) -> Index:
        return self.keys * 5
