"""Operations that stay whole, because a tuned routine runs them far faster than fused loops can."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .index import Index, ceil_divide, product
from .scalar import Scalar
from .tensor import Buffer, Stage

_GATHERED = 4  # The cost of a multiply-add whose operand comes from anywhere in memory.
_COMPARING = 200  # The cost of sorting, for each key.
_CONTEXT_WORK = 4096  # Of paged attention for each feature of a row. Only the call knows how long the context is.


class TileElement(Scalar):
    """The routine's result at (batch, row, column), while its tile is still in cache."""

    def __init__(self, batch: Index, row: Index, column: Index, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype, indices=(batch, row, column))


class SecondTileElement(TileElement):
    """In the gradients of FlexAttention: the same element of a second product."""


@dataclass(eq=False)
class Contraction:
    """Its result is a batch of matrices. Each operand is a stage that says where its elements come from."""

    routine = ""  # The name of its source file. A subclass sets it, or else the lowering.
    batches: Index
    rows: Index
    columns: Index
    operands: dict[str, Stage]
    side_results: list[Buffer] = field(default_factory=list, kw_only=True)  # Dense; the routine writes them itself.
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)  # Of the result, and of float operands, in memory.
    operand_types: dict[str, torch.dtype] = field(default_factory=dict, kw_only=True)  # Of those that differ.
    experts: Index = field(default=0, kw_only=True)  # In a mixture of them, whose operand `ends` divides the rows.

    # What generated code makes of each score, whose value it reads as a tile's element at [batch, key, query].
    score_mod: Stage | None = field(default=None, kw_only=True)

    def stored_as(self, name: str, element: torch.dtype) -> torch.dtype:
        """The type in which the routine reads an operand, whose elements are computed as `element`."""
        return self.operand_types.get(name, self.dtype if element.is_floating_point else element)

    def reads(self, name: str, element: torch.dtype, stored: torch.dtype) -> bool:
        """Whether it can read that operand where it lies, in the type `stored`."""
        return stored == self.stored_as(name, element)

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
    half: torch.dtype | None = None  # The routine also reads operands of this type.

    def reads(self, name: str, element: torch.dtype, stored: torch.dtype) -> bool:
        return stored == self.half or super().reads(name, element, stored)

    @property
    def depth(self) -> Index:
        return self.shared


@dataclass(eq=False)
class Sort(Contraction):
    """For each row of `keys` [1, row, key], the places of its first keys in order."""

    routine = "sort"
    length: Index
    is_descending: bool
    is_stable: bool  # A sort, and not a top k.
    is_sorted: bool

    @property
    def work(self) -> Index:
        return self.rows * self.length * _COMPARING


@dataclass(eq=False)
class Transposition(Contraction):
    """Its operand `source` [batch, row, column], transposed in registers where its columns are contiguous."""

    routine = "transposition"

    @property
    def depth(self) -> Index:
        return 1


@dataclass(eq=False)
class Sddmm(Contraction):
    """`left @ right.T` at the entries that `rows` and `columns` list. The result is one row."""

    routine = "sddmm"
    shared: Index
    dense_elements: Index  # They tell the routine whether its operands fit in a cache.

    @property
    def depth(self) -> Index:
        return self.shared * _GATHERED


@dataclass(eq=False)
class Spmm(Contraction):
    """The CSR matrix of `values`, `starts` and `columns`, times `dense`."""

    routine = "spmm"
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
class ImplicitGemm(Matmul):
    """A convolution on a GPU. Operands `left` [image, y, x, channel] and `right` [filter, y, x, channel].

    The result has a row for each pixel of all images, and a column for each filter.
    """

    routine = "convolution"
    images: Index = field(kw_only=True)
    channels: Index = field(kw_only=True)
    height: Window = field(kw_only=True)
    width: Window = field(kw_only=True)

    @property
    def patch(self) -> tuple[Index, ...]:
        return self.height.kernel, self.width.kernel, self.channels


@dataclass(eq=False)
class PackedGemm(Contraction):
    """Operands `input` [image, y, x, channel] and `weight`, in panels of the routine's format (weights/formats.py).

    The result has a row for each pixel of all images, and a column for each output channel.
    """

    images: Index
    groups: Index
    input_channels: Index
    height: Window
    width: Window
    tactic: tuple[int, ...] = (0, 0, 0)  # Winograd's side, the microkernel's vectors and the parts of the rows.
    padding: int = 0  # The word that stands for zeros.

    @property
    def per_word(self) -> int:
        return 4 // self.operand_types["input"].itemsize

    @property
    def depth(self) -> Index:
        return self.input_channels // self.groups * self.height.kernel * self.width.kernel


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
class FlexAttention(Attention):
    """With a `score_mod`. Its operand `blocks` [head, block of queries, block of keys] is zero where all is masked.
    Without that operand, every block counts.

    Each gradient has the same form with no softmax: `score_mod` gives the weights of the values, and may also read the
    product of `second_query` and `second_key`. Only Triton has that form, since torch refuses it on the CPU.
    """

    query_block: Index
    key_block: Index
    normalizes: bool = True
    second_features: Index = 0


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


@dataclass(eq=False)
class Lstm(Contraction):
    """The operands of `kiln.lstm`, each as a batch of matrices. A batch of the result is a step."""

    routine = "lstm"
    steps: Index
    is_reversed: bool

    @property
    def depth(self) -> Index:
        return self.columns * 4


@dataclass(eq=False)
class PagedAttention(Contraction):
    """The operands of graph/paging.py, each as a batch of matrices. A batch of the result is a query head.

    On a GPU, one routine stores the keys and values, and a second attends. Its operand `stored` is the first's result.
    """

    routine = "paged_attention"
    key_heads: Index
    features: Index
    value_features: Index
    scale: float = 1
    softcap: float = 0
    distances: Index = 0  # Those of the operand `bias`.

    @property
    def work(self) -> Index:
        return self.rows * self.key_heads * self.features * _CONTEXT_WORK


@dataclass(eq=False)
class Sampling(Contraction):
    """Operands `logits` [1, row, token] and `table`, as in graph/sampling.py."""

    routine = "sampling"
    vocabulary: Index

    @property
    def work(self) -> Index:
        return self.rows * self.vocabulary * 4
