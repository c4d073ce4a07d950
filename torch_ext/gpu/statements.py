"""Triton for a kernel's levels and statements."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence

from ..ir.contraction import TileElement
from ..ir.index import Index, at_most, is_size
from ..ir.operators import identity
from ..ir.scalar import Apply, Checked, Constant, Fault, Literal, Load, Position, Scalar, Uniform, Within
from ..ir.tensor import Buffer
from ..loops.ir import Accumulator, Let, Store, Update, used_by
from .code import Line, Term, blocks_of, grouped
from .indices import Indices
from .levels import Block, Item, Level, power_of_two
from .syntax import constant, conversion, from_memory, operation, to_memory, type_name

_ATOMICS = {"add": "tl.atomic_add", "maximum": "tl.atomic_max", "minimum": "tl.atomic_min"}
_MESSAGES = {Fault.INDEX: "index out of range", Fault.PROBABILITY: "a probability is not between 0 and 1"}


class Statements:
    def __init__(self, indices: Indices, private: Container[Buffer]) -> None:
        self.indices, self.code, self.terms, self.private = indices, indices.code, indices.terms, private
        self.tile: Term | None = None  # What a matrix product hands to its epilogue.
        self.open: list[Block] = []
        self.partials: dict[Accumulator, Term] = {}
        self.scans: set[Scalar] = set()
        self.writes: Counter[Buffer] = Counter()
        self.private_stores: dict[Buffer, list[Line]] = defaultdict(list)
        self.loaded: set[Buffer] = set()
        # Since the last barrier. One program's threads may hold the same element, each in another statement.
        self.unsettled_loads: set[Buffer] = set()
        self.unsettled_stores: set[Buffer] = set()

    def drop_unread_stores(self) -> None:
        """Those of the private buffers whose every reader found its value in a register."""
        for buffer, lines in self.private_stores.items():
            for line in lines:
                line.is_wanted = buffer in self.loaded

    def write(self, items: Sequence[Item]) -> None:
        for item in items:
            match item:
                case Let(value):
                    self.terms[value] = self.value(value)
                case Update():
                    self.update(item)
                case Store():
                    self.store(item)
                case Level():
                    self.level(item)

    def level(self, level: Level) -> None:
        statements = list(level.statements())
        sites = {each.accumulator: site.block for each, site in statements if isinstance(each, Update)}
        needed = {value for each, _ in statements for value in used_by(each)}
        self.scans.update(each for each in level.accumulators if each in needed)
        for accumulator in level.accumulators:
            blocks = self.open if accumulator in self.scans else sites[accumulator].path
            start = self.identity(accumulator, self.indices.shape(blocks))
            self.partials[accumulator] = self.code.assign(start, frozenset(blocks), "a")
        if level.block.kind == "loop":
            loads = (each.value for each, _ in statements if isinstance(each, Let) and isinstance(each.value, Load))
            self.settle(any(load.buffer in self.unsettled_stores for load in loads))
        earlier_loads, earlier_stores = set(self.unsettled_loads), set(self.unsettled_stores)
        with self.entered(level.block):
            self.indices.bind(level.block, level.axes)
            self.write(level.body)
        if level.block.kind == "loop":  # It may make no round, and then passes none of its barriers.
            self.unsettled_loads |= earlier_loads
            self.unsettled_stores |= earlier_stores
        for accumulator in level.accumulators:
            if accumulator not in self.scans:
                text = self.partials[accumulator].text
                for dim in reversed(range(len(self.open), len(sites[accumulator].path))):
                    text = f"reduce({text}, {dim}, {accumulator.combine}, keep_dims=True)"
                self.terms[accumulator] = self.code.assign(self.across(text), frozenset(self.open))

    def across(self, reduced: str) -> str:
        """Outside every block, values are scalars."""
        return reduced if self.open else f"only_element({reduced})"

    @contextlib.contextmanager
    def entered(self, block: Block) -> Iterator[None]:
        indices, size = self.indices, self.indices.size_name(block)
        with contextlib.ExitStack() as scope:
            if block.kind == "whole":
                extent = block.position.extent
                is_full = isinstance(extent, int) and extent == power_of_two(extent)
                indices.open(block, f"{indices.lanes(block)}.to(INDEX)", is_full)
            elif block.kind == "loop":
                start = self.code.fresh("k")
                scope.enter_context(self.code.loop(f"for {start} in range(0, {self.loop_end(block)}, {size}):"))
                indices.open(block, f"{start} + {indices.lanes(block)}.to(INDEX)")
            else:
                indices.open(block, f"{self.place_in_grid(block)} * {size} + {indices.lanes(block)}")
            self.open.append(block)
            yield
            self.open.pop()

    def loop_end(self, block: Block) -> str:
        """Where lanes have extents of their own, the longest."""
        extent = self.indices.index(block.position.extent)
        if is_size(block.position.extent) or not extent.blocks:
            return extent.text
        mask = self.indices.mask(extent.blocks)
        return f"largest({f'tl.where({mask.text}, {extent.text}, 0)' if mask else extent.text})"

    def place_in_grid(self, block: Block) -> str:
        """The grid has one axis, since CUDA allows the others few programs."""
        program, last = "tl.program_id(0).to(INDEX)", [each for each in self.indices.blocks if each.kind == "grid"][-1]
        if last.parent is None:
            return program
        size = self.indices.size_name(last)
        across = f"(({self.indices.index(last.position.extent).text} + {size} - 1) // {size})"
        return f"{program} {'%' if block is last else '//'} {across}"

    def identity(self, accumulator: Accumulator, shape: str = "[]") -> str:
        return constant(identity(accumulator.combine, accumulator.dtype), accumulator.dtype, shape)

    def update(self, update: Update) -> None:
        accumulator, term = update.accumulator, self.term(update.value)
        partial, combine, dtype = self.partials[accumulator], accumulator.combine, accumulator.dtype
        if mask := self.indices.mask(self.open):
            spare = self.code.define(self.identity(accumulator), frozenset(), "c")
            term = self.code.define(f"tl.where({mask.text}, {term.text}, {spare.text})", blocks_of([mask, term]))
        if accumulator in self.scans:
            dim, steps = len(self.open) - 1, self.spread(term, frozenset(self.open)).text
            running = operation(combine, [partial.text, f"associative_scan({steps}, {dim}, {combine})"], dtype)
            self.terms[accumulator] = self.code.assign(running, frozenset(self.open))
            total = f"reduce({steps}, {dim}, {combine}, keep_dims=True)"
            term = Term(total if partial.blocks else f"only_element({total})")
        self.code.add(f"{partial.text} = {operation(combine, [partial.text, term.text], dtype)}")

    def spread(self, term: Term, blocks: frozenset[Block]) -> Term:
        if blocks <= term.blocks:
            return term
        return self.code.define(f"tl.broadcast_to({term.text}, {self.indices.shape(blocks)})", blocks)

    def term(self, value: Scalar) -> Term:
        if isinstance(value, Constant):
            return self.code.define(constant(value.value, value.dtype), frozenset(), "c")
        return self.terms[value]

    def value(self, value: Scalar) -> Term:
        operands = list(map(self.term, value.operands))
        texts, blocks = [operand.text for operand in operands], blocks_of(operands)
        match value:
            case Apply(operator="cast"):
                return self.code.define(conversion(texts[0], value.operands[0].dtype, value.dtype), blocks)
            case Apply(operator="div", operands=(Constant(value=1), Apply(operator="sqrt") as root)):
                return self.code.define(f"libdevice.rsqrt({self.term(root.operands[0]).text})", blocks)
            case Apply():
                return self.code.define(operation(value.operator, texts, value.operands[-1].dtype), blocks)
            case Load():
                return self.load(value, operands)
            case Checked():
                self.check(operands[1], value.fault)
                return operands[0]
            case Literal():
                return Term(self.indices.parameters.name(value))
            case Position():
                position = self.index_value(value.indices[0])
                return self.code.define(f"{position.text}.to({type_name(value.dtype)})", position.blocks)
            case Within():
                return self.within(*value.indices)
            case Uniform():
                position = self.index_value(value.indices[0])
                return self.code.define(f"uniform({texts[0]}, {position.text})", blocks | position.blocks)
            case TileElement() if self.tile:
                return self.tile
        raise TypeError(f"no Triton for {type(value).__name__}")

    def index_value(self, index: Index) -> Term:
        term = self.indices.index(index)
        if term.text.isidentifier():
            return term
        return self.code.define(
            f"tl.full([], {index}, INDEX)" if isinstance(index, int) else term.text, term.blocks, "i"
        )

    def within(self, index: Index, extent: Index) -> Term:
        position, limit = self.index_value(index), self.indices.index(extent)
        below = f"{position.text} < {limit.text}"
        text = below if at_most(0, index) else f"({position.text} >= 0) & ({below})"
        return self.code.define(text, blocks_of([position, limit]), "m")

    def check(self, valid: Term, fault: Fault) -> None:
        mask = self.indices.mask(valid.blocks)
        condition = f"{valid.text} | ({mask.text} == 0)" if mask else valid.text
        if fault in _MESSAGES:
            self.code.add(f'require({condition}, {fault.value}, "{_MESSAGES[fault]}")')
        else:
            self.code.add(f"require_on_cpu({condition}, {fault.value})")

    def settle(self, is_needed: bool) -> None:
        if is_needed:
            self.code.add("tl.debug_barrier()")
            self.unsettled_loads.clear()
            self.unsettled_stores.clear()

    def address(self, buffer: Buffer, offset: Term, blocks: frozenset[Block]) -> str:
        text = self.indices.parameters.name(buffer) + ("" if offset.text == "0" else f" + {grouped(offset)}")
        return text if blocks <= offset.blocks else f"{text} + tl.full({self.indices.shape(blocks)}, 0, INDEX)"

    def load(self, load: Load, conditions: Sequence[Term]) -> Term:
        buffer, offset = load.buffer, self.indices.index(load.offset)
        if stored := self.code.known((buffer, offset)):
            return stored
        mask = self.indices.mask(blocks_of([offset, *conditions]), *conditions)
        blocks = blocks_of([offset, *filter(None, [mask])])
        text = f"tl.load({self.address(buffer, offset, blocks)}{f', {mask.text}' if mask else ''})"
        key = text, self.writes[buffer]
        if earlier := self.code.known(key):
            return earlier
        self.settle(buffer in self.unsettled_stores)
        self.unsettled_loads.add(buffer)
        self.loaded.add(buffer)
        return self.code.note(key, self.code.assign(from_memory(text, buffer.dtype), blocks))

    def store(self, store: Store) -> None:
        buffer, offset, value = store.buffer, self.indices.index(store.offset), self.term(store.value)
        mask = self.indices.mask(self.open)
        arguments = [self.address(buffer, offset, frozenset(self.open)), to_memory(value.text, buffer.dtype)]
        arguments += [mask.text] if mask else []
        self.settle(buffer in self.unsettled_loads)
        if store.combine:
            line = self.code.add(f'{_ATOMICS[store.combine]}({", ".join(arguments)}, sem="relaxed")')
        else:
            line = self.code.add(f"tl.store({', '.join(arguments)})")
        self.unsettled_stores.add(buffer)
        self.writes[buffer] += 1
        if buffer in self.private:
            self.private_stores[buffer].append(line)
        if not store.may_collide:
            self.code.note((buffer, offset), value)
