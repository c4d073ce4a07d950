"""C++ that describes a contraction to its routine, in the structures of contraction.h."""

import itertools
from collections.abc import Iterator

import torch

from ..ir.contraction import (
    Attention,
    AttentionGradient,
    Convolution,
    FlexAttention,
    Lstm,
    Matmul,
    PackedGemm,
    PagedAttention,
    Sampling,
    Sddmm,
    Sort,
    Spmm,
    Transposition,
    WeightGradient,
)
from ..ir.dtypes import BITS
from ..ir.index import Axis, Index, hint, is_size, stride_of
from ..ir.scalar import Constant, walk
from ..ir.tensor import Buffer
from ..loops.ir import Kernel, Routine, accesses_in
from ..units import CACHE_BYTES
from .names import Names
from .statements import indented
from .syntax import constant
from .values import Values

PROLOGUE = "_prologue"
_MAX_STREAMS = 2


def locators(routine: Routine, names: Names, kernel: str) -> Iterator[tuple[str, str]]:
    """The signature and the statement of each function that finds one matrix of a batch."""
    if not isinstance(routine.contraction, Convolution | PackedGemm | WeightGradient):
        for name, operand in routine.operands.items():
            if name == "ends":
                continue
            start = names.index(operand.start, {operand.batch: "batch"} if isinstance(operand.batch, Axis) else None)
            signature = f"static const void* {kernel}_{name}(const int64_t* arguments, int64_t batch)"
            yield signature, f"return {names.parameter(operand.buffer)} + ({start});"


def routine_call(kernel: Kernel, values: Values, prefix: str) -> list[str]:
    assert kernel.routine is not None and kernel.routine_name is not None
    problem, address = kernel.routine.contraction, values.names.argument
    lines: list[str] = []
    for node in walk(problem.scale) if isinstance(problem, Attention) else ():
        lines += [] if isinstance(node, Constant) else values.let(node, None)
    kind = "Attention" if isinstance(problem, FlexAttention) else type(problem).__name__
    fields = _Fields(kernel.routine, values, prefix).all()
    if isinstance(problem, PackedGemm):
        fields.append(_braced(*itertools.islice(_streams(kernel, values), _MAX_STREAMS)))
    if kernel.is_outer_product and kernel.prologue and (first := kernel.prologue.routine):
        parts = [_braced(*_Fields(first, values, prefix + PROLOGUE).all()), _braced(*fields)]
        parts += [f"(Routine<{type(each).__name__}>){address(each.routine)}" for each in (first.contraction, problem)]
        kind, fields = "OuterProduct", [*parts, _braced(f"{prefix}{PROLOGUE}_finish", "arguments")]
    return [
        *lines,
        f"const {kind} problem{{",
        *indented([f"{field}," for field in fields]),
        "};",
        f"((Routine<{kind}>){address(kernel.routine_name)})(team, problem, {{{prefix}_finish, arguments}});",
    ]


def _streams(kernel: Kernel, values: Values) -> Iterator[str]:
    """What the epilogue touches once for each element, and is too large to have stayed in cache."""
    assert kernel.routine is not None
    _, row, column = kernel.routine.tile
    if not (isinstance(row, Axis) and isinstance(column, Axis)) or hint(row.extent * column.extent) * 4 < CACHE_BYTES:
        return
    for access in accesses_in(kernel.body):
        if access.buffer.dtype != BITS:
            step = stride_of(access.offset, row)
            if step and is_size(step) and is_size(start := access.offset - row * step - column):
                size = access.buffer.dtype.itemsize
                yield _braced(values.address(access.buffer, start, None), values.names.index(step * size), str(size))


def _braced(*fields: str) -> str:
    return f"{{{', '.join(fields)}}}"


class _Fields:
    def __init__(self, routine: Routine, values: Values, kernel: str) -> None:
        self.problem, self.operands, self.values, self.kernel = routine.contraction, routine.operands, values, kernel

    def all(self) -> list[str]:
        match problem := self.problem:
            case Matmul():
                sizes = self.sizes(problem.batches, problem.rows, problem.columns, problem.depth)
                halves = (int(self.operands[name].buffer.dtype == problem.half) for name in ("left", "right"))
                return [sizes, self.matrices("left"), self.matrices("right"), self.sizes(*halves), self.experts()]
            case Sort():
                has_floats = problem.operand_types["keys"].is_floating_point
                flags = map(int, (problem.is_descending, problem.is_stable, problem.is_sorted, has_floats))
                return [self.sizes(problem.rows, problem.length, problem.columns, *flags), self.matrices("keys")]
            case Transposition():
                return [self.sizes(problem.batches, problem.rows, problem.columns), self.matrices("source")]
            case Sddmm():
                sizes = self.sizes(
                    problem.columns, problem.shared, problem.dense_elements, int(problem.dtype.itemsize == 8)
                )
                return [sizes, *map(self.matrices, ("left", "right", "rows", "columns"))]
            case Spmm():
                sizes = self.sizes(
                    problem.rows, problem.columns, problem.dense_elements, int(problem.dtype.itemsize == 8)
                )
                return [sizes, *map(self.matrices, ("values", "starts", "columns", "dense"))]
            case Convolution():
                weight = [
                    f"(const float*)({self.address('weight')})",
                    self.sizes(int(self.operands["weight"].channels_last)),
                ]
                return [*self.convolution(problem, problem.batches), *weight]
            case PackedGemm():
                strides = (stride // problem.per_word for stride in self.operands["input"].strides[:3])
                channels = problem.input_channels // problem.per_word
                return [
                    self.sizes(problem.images, problem.groups, channels, problem.columns),
                    *(_braced(self.sizes(*window)) for window in (problem.height, problem.width)),
                    f"(const float*)({self.address('input')}), {self.sizes(*strides)}",
                    f"{self.address('weight')}, {self.sizes(*problem.tactic, problem.padding)}",
                    self.experts(),
                ]
            case WeightGradient():
                convolution = _braced(*self.convolution(problem, problem.images), "nullptr", "0")
                return [convolution, self.planes("gradient"), self.sizes(problem.batches)]
            case PagedAttention():
                cache = self.operands["cache"].buffer
                shape = problem.batches, problem.key_heads, problem.features, problem.value_features, problem.distances
                return [
                    self.sizes(*shape, cache.shape[1], int(cache.dtype.itemsize == 2)),
                    *map(self.matrices, ("query", "key", "value", "cache", "table", "place", "sinks", "bias")),
                    *(constant(each, torch.float32) for each in (problem.scale, problem.softcap)),
                ]
            case Sampling():
                return [self.sizes(problem.rows, problem.vocabulary), *map(self.matrices, ("logits", "table"))]
            case AttentionGradient():
                return [
                    _braced(*self.attention(problem), "nullptr"),
                    *map(self.matrices, ("output", "gradient", "logsumexp")),
                    self.sizes(problem.heads),
                    *map(self.side_result, (problem.key_gradient, problem.value_gradient)),
                ]
            case Attention():
                fields = [*self.attention(problem), next(map(self.side_result, problem.side_results), "nullptr")]
                if isinstance(problem, FlexAttention):
                    fields += [_braced(f"{self.kernel}{PROLOGUE}_finish", "arguments"), self.matrices("blocks")]
                    fields += [self.sizes(problem.query_block, problem.key_block)]
                return fields
            case Lstm():
                sizes = self.sizes(problem.steps, problem.rows, problem.columns, int(problem.is_reversed))
                return [sizes, *map(self.matrices, ("gates", "weight", "hidden", "cell"))]
        raise TypeError(problem)

    def experts(self) -> str:
        return _braced(self.address("ends"), self.sizes(self.problem.experts)) if "ends" in self.operands else "{}"

    def convolution(self, problem: Convolution | WeightGradient, images: Index) -> list[str]:
        return [
            self.sizes(images, problem.groups, problem.input_channels, problem.rows),
            *(_braced(self.sizes(*window)) for window in (problem.height, problem.width)),
            self.planes("input"),
        ]

    def attention(self, problem: Attention) -> list[str]:
        return [
            self.sizes(problem.batches, problem.rows, problem.keys, problem.features, problem.columns),
            *map(self.matrices, ("query", "key", "value", "mask")),
            self.sizes(int(problem.causal)),
            self.values.name(problem.scale),
        ]

    def sizes(self, *indices: Index) -> str:
        return ", ".join(map(self.values.names.index, indices))

    def matrices(self, name: str) -> str:
        operand = self.operands.get(name)
        return _braced(f"{self.kernel}_{name}", self.sizes(*operand.strides)) if operand else "{}"

    def address(self, name: str) -> str:
        return self.values.address(self.operands[name].buffer, self.operands[name].start, None)

    def planes(self, name: str) -> str:
        return f"{self.address(name)}, {self.sizes(*self.operands[name].strides[:2])}"

    def side_result(self, buffer: Buffer) -> str:
        return self.values.names.parameter(buffer) if buffer in self.problem.side_results else "nullptr"
