"""C++ for single statements, in scalar form or for a block of lanes."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from ..ir.contraction import TileElement
from ..ir.dtypes import BITS
from ..ir.index import Axis, Index, Lookup, atoms_of, axes_of, stride_of
from ..ir.operators import identity
from ..ir.patterns import lane_offsets, within_one_vector
from ..ir.scalar import Apply, Checked, Constant, Literal, Load, Position, Scalar, Uniform, Within
from ..ir.tensor import Buffer
from ..loops.ir import Accumulator, Kernel, Store
from .names import Names
from .syntax import TYPES, Block, constant, operation, value_type

TILE_ROW, TILE_COLUMN = "tile_row", "tile_column"
_FARTHEST_LANE = 2**30


class Values:
    """Where `block` is None, a value is the same in every lane and is a plain scalar."""

    def __init__(self, kernel: Kernel, names: Names) -> None:
        self.kernel, self.names = kernel, names

    def varies(self, value: Scalar, block: Block | None) -> bool:
        return block is not None and block.axis in value.axes

    def name(self, value: Scalar, block: Block | None = None) -> str:
        """A vector if there is a block."""
        text = constant(value.value, value.dtype) if isinstance(value, Constant) else self.names.of(value, "v")
        if block is None:
            return text
        return self.vector_name(value, block) if self.varies(value, block) else f"splat<{block.lanes}>({text})"

    def vector_name(self, value: Scalar, block: Block) -> str:
        return f"{self.names.of(value, 'v')}_{block.copy}"

    def index(self, index: Index, block: Block | None, lane: bool = False) -> str:
        """At the block's first lane, or at the one that the variable `lane` names."""
        if block is None:
            return self.names.index(index)
        terms = [self.names.of(block.axis, "i"), *[str(block.copy * block.lanes)] * bool(block.copy), *["lane"] * lane]
        overrides: dict[Axis | Scalar, str] = {block.axis: f"({' + '.join(terms)})" if terms[1:] else terms[0]}
        for atom in atoms_of(index):
            if isinstance(atom, Lookup) and self.varies(atom.value, block):
                overrides[atom.value] = f"{self.vector_name(atom.value, block)}[lane]"
        return self.names.index(index, overrides)

    def by_lane(self, index: Index, block: Block) -> str:
        return f"[&](int lane) {{ return {self.index(index, block, lane=True)}; }}"

    def pointer(self, buffer: Buffer) -> str:
        return self.names.of(buffer, "row") if buffer in self.kernel.locals else self.names.parameter(buffer)

    def address(self, buffer: Buffer, offset: Index, block: Block | None) -> str:
        return self.pointer(buffer) + ("" if offset == 0 else f" + ({self.index(offset, block)})")

    def let(self, value: Scalar, block: Block | None) -> list[str]:
        definition = self.expression(value, block)
        lines = [f"const {value_type(value.dtype, block)} {self.name(value, block)} = {definition};"]
        if isinstance(value, Checked):
            invalid = f"logical_not({self.name(value.operands[1], block)})"
            failed = invalid if block is None else f"any({invalid}{' & live' * block.is_tail})"
            lines.append(f"if ({failed}) team.fail({value.fault.value});")
        return lines

    def expression(self, value: Scalar, block: Block | None) -> str:
        operands = [self.name(operand, block) for operand in value.operands]
        match value:
            case Apply(operator="cast"):
                function = "from_bool" if value.operands[0].dtype == torch.bool else "cast"
                return f"{function}<{TYPES[value.dtype]}>({operands[0]})"
            case Apply():
                return operation(value.operator, operands)
            case Load():
                return self.load(value, block)
            case Checked():
                return operands[0]
            case Literal():  # By address, as is a float that Dynamo has made a tensor of: one kernel serves both.
                return f"load({self.names.parameter(value)})"
            case Position():
                return self.position(value, block)
            case Within():
                return self.within(value, block)
            case Uniform():
                return self.uniform(value, block)
            case TileElement():
                return self.tile_element(value, block)
        raise TypeError(f"no C++ for {type(value).__name__}")

    def load(self, load: Load, block: Block | None) -> str:
        address = self.address(load.buffer, load.offset, block)
        mask = None if load.mask is None else self.name(load.mask, block if self.varies(load.mask, block) else None)
        lane_masks = ["live"] if block and block.is_tail else []
        if mask and load.mask is not None and self.varies(load.mask, block):
            lane_masks, mask = [*lane_masks, mask], None
        text = f"load({address})" if block is None else self.vector_load(load, address, " & ".join(lane_masks), block)
        return text if mask is None else f"{mask} ? {text} : {value_type(load.dtype, block)}{{}}"

    def vector_load(self, load: Load, address: str, mask: str, block: Block) -> str:
        stride, width = stride_of(load.offset, block.axis), f"<{block.lanes}>"
        if stride == 1 and mask in ("", "live"):
            return f"load{width}({address}{', count' if mask else ''})"
        if load.buffer.dtype != BITS:
            if stride == 1:
                return f"load_masked({address}, {mask})"
            if stride == 2:
                return f"load_every_other({address}, {mask})" if mask else f"load_every_other{width}({address})"
            if block.is_aligned and (offsets := within_one_vector(load.offset, block.axis, block.lanes)):
                return _shuffled_load(address, offsets, mask)
        source = f"{self.pointer(load.buffer)}, {self.by_lane(load.offset, block)}"
        return f"gather({source}, {mask})" if mask else f"gather{width}({source})"

    def position(self, value: Position, block: Block | None) -> str:
        [index], kind = value.indices, TYPES[value.dtype]
        if block is None:
            return self.index(index, None)
        stride = stride_of(index, block.axis)
        if stride is None and block.is_aligned and (offsets := lane_offsets(index, block.axis, block.lanes)):
            return f"{value_type(value.dtype, block)}{{{_listed(offsets)}}} + {kind}({self.index(index, block)})"
        if stride is None:
            return f"by_lane<{kind}, {block.lanes}>({self.by_lane(index, block)})"
        steps = "" if stride == 1 else f" * {kind}({self.index(stride, None)})"
        return f"iota<{kind}, {block.lanes}>(){steps} + {kind}({self.index(index, block)})"

    def within(self, value: Within, block: Block | None) -> str:
        index, extent = value.indices
        if block is not None and block.axis not in axes_of(extent):
            start, limit = self.index(index, block), self.index(extent, None)
            if isinstance(stride := stride_of(index, block.axis), int) and stride > 0:
                return f"lanes_within<{block.lanes}, {stride}>({start}, {limit})"
            offsets = lane_offsets(index, block.axis, block.lanes) if block.is_aligned else None
            if offsets and max(map(abs, offsets)) < _FARTHEST_LANE:
                return f"offsets_within(Mask<{block.lanes}>{{{_listed(offsets)}}}, {start}, {limit})"
        test = f"uint64_t({self.index(index, block, lane=True)}) < uint64_t({self.index(extent, block, lane=True)})"
        return test if block is None else f"by_lane<int32_t, {block.lanes}>([&](int lane) {{ return -({test}); }})"

    def uniform(self, value: Uniform, block: Block | None) -> str:
        [position], seed = value.indices, self.name(value.operands[0])
        if block is not None and stride_of(position, block.axis) == 1:
            return f"uniform<{block.lanes}>({seed}, {self.index(position, block)})"
        draw = f"uniform({seed}, {self.index(position, block, lane=True)})"
        return draw if block is None else f"by_lane<float, {block.lanes}>([&](int lane) {{ return {draw}; }})"

    def tile_element(self, value: TileElement, block: Block | None) -> str:
        by_rows = block is not None and block.axis not in axes_of(value.indices[2])
        offset = self.tile_offset(value.indices, block, by_rows)
        if block is None:
            return f"tile_data[{offset}]"
        if not by_rows:
            return f"load<{block.lanes}>(tile_data + ({offset}){', count' * block.is_tail})"
        source = f"tile_data, [&](int lane) {{ return {offset}; }}"
        return f"gather({source}, live)" if block.is_tail else f"gather<{block.lanes}>({source})"

    def tile_offset(self, indices: Sequence[Index], block: Block | None, lane: bool = False) -> str:
        row, column = (self.index(index, block, lane) for index in indices[1:])
        return f"({row} - {TILE_ROW}) * tile_stride + {column} - {TILE_COLUMN}"

    def store(self, store: Store, block: Block | None) -> str:
        value, routine = self.name(store.value, block), self.kernel.routine
        if routine and store.buffer is routine.scores:
            address = f"(float*)tile_data + ({self.tile_offset(routine.tile, block)})"
        else:
            address = self.address(store.buffer, store.offset, block)
        if store.combine:
            old = self.load(Load(store.buffer, (store.offset,)), block)
            value = f"{value_type(store.value.dtype, block)}({operation(store.combine, [old, value])})"
        if block is None or stride_of(store.offset, block.axis) == 1:
            if block and store.buffer.dtype == BITS:
                address = self.owning(address, store.offset, block)
            return f"store({address}, {value}{', count' if block and block.is_tail else ''});"
        if stride_of(store.offset, block.axis) == 2 and store.buffer.dtype != BITS:
            return f"store_every_other({address}, {value}{', count' * block.is_tail});"
        target = f"{self.pointer(store.buffer)}, {self.by_lane(store.offset, block)}"
        return f"scatter({target}, {value}{', live' * block.is_tail});"

    def owning(self, address: str, offset: Index, block: Block) -> str:
        """Says which bits around the address only this thread writes: the bytes at their edges need atomics."""
        if block.bounds is None:
            return address
        at, (_, begin, end) = self.index(block.axis, block), block.bounds
        if block.rows and stride_of(offset, block.rows.axis) == block.axis.extent:
            row = self.index(block.rows.axis, None)
            begin, end = (f"({end}) * ({limit} - {row})" for limit in (block.rows.begin, block.rows.end))
        return f"({address}).owning({at} - ({begin}), {end} - {at})"

    def start(self, accumulator: Accumulator, block: Block | None) -> str:
        text = constant(identity(accumulator.combine, accumulator.dtype), accumulator.dtype)
        return text if block is None else f"splat<{block.lanes}>({text})"

    def update(self, accumulator: Accumulator, value: Scalar, block: Block | None) -> str:
        name = self.name(accumulator) if block is None else self.vector_name(accumulator, block)
        term = self.name(value, block)
        if block and block.is_tail:
            term = f"select(live, {term}, {self.start(accumulator, block)})"
        elif accumulator.combine == "add" and _asks_for_fma(value):
            return f"{name} = {operation('fma', [*(self.name(each, block) for each in value.operands[:2]), name])};"
        return f"{name} = {operation(accumulator.combine, [name, term])};"


def _asks_for_fma(term: Scalar) -> bool:
    """A term that is written `fma(a, b, 0)` need not be rounded before it is added."""
    is_fma = isinstance(term, Apply) and term.operator == "fma"
    return is_fma and isinstance(addend := term.operands[2], Constant) and addend.value == 0


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


def _shuffled_load(address: str, offsets: Sequence[int], mask: str) -> str:
    """An element is loaded if any lane that takes it is live."""
    lanes = len(offsets)
    source = f"load<{lanes}>({address}, {max(offsets) + 1})"
    if mask:
        takers = [[lane for lane, offset in enumerate(offsets) if offset == element] for element in range(lanes)]
        rounds = itertools.zip_longest(*takers, fillvalue=lanes)
        source = f"load_masked({address}, {' | '.join(f'pick<{_listed(each)}>({mask})' for each in rounds)})"
    return f"pick<{_listed(offsets)}>({source})"
