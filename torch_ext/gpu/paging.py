"""The two halves of paged attention (graph/paging.py). A program takes one row and one key-value head."""

from collections.abc import Container

from ..graph.paging import HEADER_WORDS, PAGE, Span, head_elements
from ..ir.contraction import PagedAttention
from ..ir.index import Axis, Index, hint
from ..ir.tensor import Buffer
from ..loops.ir import Kernel
from ..runtime.gpu.records import Shape
from ..runtime.gpu.shapes import attention_shapes, tile_side
from .code import Parameters, Term
from .levels import Block
from .routines import RoutineWriter
from .statements import Statements
from .syntax import from_memory, to_memory

_HEADS, _KEYS = 16, 128  # Of a tile, at most.


class PagingWriter(RoutineWriter):
    """It stores the keys and values if the routine has those, and else attends with the heads that share them."""

    def __init__(self, kernel: Kernel, parameters: Parameters, private: Container[Buffer]) -> None:
        assert kernel.routine and isinstance(kernel.routine.contraction, PagedAttention)
        problem = self.problem = kernel.routine.contraction
        self.stores = "key" in problem.operands
        row = problem.operands["key" if self.stores else "query"].indices[1]
        self.rows = row.extent if isinstance(row, Axis) else 1
        sharing = 1 if self.stores else problem.batches // problem.key_heads
        self.heads = Block("grid", Axis(sharing), sharing, None)
        self.columns = Block("whole", Axis(problem.value_features), problem.value_features, self.heads)
        keys = Block("loop", Axis(_KEYS), _KEYS, self.heads)
        super().__init__(kernel, parameters, private, [self.heads, keys, self.columns])
        self.depth, self.cache_type = hint(problem.features), self.operands["cache"].buffer.dtype

    @property
    def batches(self) -> Index:
        return self.rows * self.problem.key_heads

    @property
    def shapes(self) -> list[Shape]:
        return attention_shapes((_HEADS, _KEYS), tile_side(self.depth), hint(self.problem.value_features), 4)

    def write(self) -> Statements:
        code, problem = self.code, self.problem
        code.add(f"batch, top, left = tile_of(tl.program_id(0).to(INDEX), {self.text(self.heads.typical)}, 1, B0, 1)")
        code.add(f"row, head = batch // {problem.key_heads}, batch % {problem.key_heads}")
        code.add(f"spans = {self.address('table', 0, HEADER_WORDS)}")
        code.add(f"span, earlier = span_of(row, spans, tl.load({self.address('table', 0, 0)}), {len(Span._fields)})")
        code.add(f"position = ({self.field('position')} + earlier).to(INDEX)")
        size = head_elements(self.depth, hint(problem.value_features))
        code.add(f"base = tl.load({self.address('place', 0, 0)}).to(INDEX) + head * {size}")
        return self.store() if self.stores else self.attend()

    def field(self, name: str) -> str:
        return f"tl.load(span + {Span._fields.index(name)})"

    def word(self, name: str, place: str) -> str:
        """The address of an element of a one-row operand."""
        last = self.problem.operands[name].indices[2]
        return self.address(name, 0, self.axis(place, last.extent if isinstance(last, Axis) else 1))

    def cached(self, name: str, page: str, token: str, feature: str) -> str:
        values = head_elements(0, hint(self.problem.value_features)) // PAGE
        place = f"{token} % {PAGE}"
        inner = (
            f"{feature} * {PAGE} + {place}"
            if name == "key"
            else f"{PAGE * self.depth} + {place} * {values} + {feature}"
        )
        extents = (x.extent if isinstance(x, Axis) else 1 for x in self.problem.operands["cache"].indices[1:])
        return self.address("cache", *map(self.axis, (page, f"base + {inner}"), extents))

    def store(self) -> Statements:
        place = f"{self.field('pages_at')} + position // {PAGE}"
        self.code.add(f"page = tl.load({self.word('table', place)}).to(INDEX)")
        for name, width in ("key", self.depth), ("value", hint(self.problem.value_features)):
            lanes = f"tl.arange(0, {tile_side(width)})"
            source = self.address(name, self.axis("row", self.rows), self.axis(lanes, width), batch="head")
            new = from_memory(f"tl.load({source} + 0 * {lanes}, {lanes} < {width})", self.operands[name].buffer.dtype)
            address = self.cached(name, "page", "position", lanes)
            self.code.add(f"tl.store({address}, {to_memory(new, self.cache_type)}, {lanes} < {width})")
        return self.statements(self.kernel, "tl.full([], 0, tl.float32)", ())

    def attend(self) -> Statements:
        code, indices, problem = self.code, self.indices, self.problem
        indices.open(self.heads, f"top + {indices.lanes(self.heads)}")
        indices.open(self.columns, f"{indices.lanes(self.columns)}.to(INDEX)")
        is_head, is_column = (indices.masks[each][0].text for each in (self.heads, self.columns))
        code.add(f"heads = head * {self.text(self.heads.typical)} + {self.text(self.heads.position)}")
        code.add(f"features = tl.arange(0, {tile_side(self.depth)})")
        at = self.axis("row", self.rows), self.axis("features[None, :]", self.depth)
        address = f"{self.address('query', *at, batch='heads')} + tl.full([B0, {tile_side(self.depth)}], 0, INDEX)"
        query = f"tl.load({address}, {is_head} & (features[None, :] < {self.depth}), other=0.0)"
        code.add(f"query = {from_memory(query, self.operands['query'].buffer.dtype)}")
        if is_causal := "stored" in self.operands:
            code.add(f"begin = tl.maximum(position + 1 - tl.load({self.address('place', 0, 1)}), 0)")
            code.add(f"end, pages_at = position + 1, {self.field('pages_at')}")
        else:
            code.add(f"begin, end, pages_at = 0, {self.field('source_length')}, {self.field('source_pages_at')}")
        code.add("tile, total = tl.full([B0, B2], 0, tl.float32), tl.full([B0, 1], 0, tl.float32)")
        code.add('peak = tl.full([B0, 1], float("-inf"), tl.float32)')
        if "sinks" in self.operands:  # A sink is one more key, whose value is zero.
            code.add(f"sinks = tl.load({self.word('sinks', 'heads')} + 0 * heads, {is_head}, other=0.0)")
            code.add("unused, peak, total, tile = softmax_step(sinks, peak, total, tile)")
        with code.loop("for start in range(begin // B1 * B1, end, B1):"):
            code.add("tokens = start + tl.arange(0, B1)")
            code.add("seen = (tokens >= begin) & (tokens < end)")
            code.add(f"pages = tl.load({self.word('table', f'pages_at + tokens // {PAGE}')}, seen, other=0).to(INDEX)")
            address = self.cached("key", "pages[None, :]", "tokens[None, :]", "features[:, None]")
            keys = f"tl.load({address}, seen[None, :] & (features[:, None] < {self.depth}), other=0.0)"
            address = self.cached("value", "pages[:, None]", "tokens[:, None]", self.text(self.columns.position))
            values = f"tl.load({address}, seen[:, None] & {is_column}, other=0.0)"
            code.add(f"keys, values = {from_memory(keys, self.cache_type)}, {from_memory(values, self.cache_type)}")
            code.add(f"scores = multiply_add(query, keys, tl.full([B0, B1], 0, tl.float32)) * {problem.scale!r}")
            if problem.softcap:
                code.add(f"scores = libdevice.tanh(scores / {problem.softcap!r}) * {problem.softcap!r}")
            if is_causal and "bias" in self.operands:
                distance = f"tl.minimum(position - tokens[None, :], {self.text(problem.distances - 1)})"
                at = self.axis("heads", problem.batches), self.axis(distance, problem.distances)
                address = f"{self.address('bias', *at)} + tl.full([B0, B1], 0, INDEX)"
                code.add(f"scores += tl.load({address}, {is_head} & seen[None, :], other=0.0)")
            code.add('scores = tl.where(seen[None, :], scores, float("-inf"))')
            code.add("weights, peak, total, tile = softmax_step(scores, peak, total, tile)")
            code.add("tile = multiply_add(weights, values, tile)")
        code.add("tile = divide(tile, total)")
        places = Term("heads", frozenset([self.heads])), Term("row"), indices.terms[self.columns.position]
        return self.statements(self.kernel, "tile", (self.heads, self.columns), places)
