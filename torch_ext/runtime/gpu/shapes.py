"""Launch sizes: the heuristic's choice for a function at given extents, and the others that are worth timing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .records import Dimension, Function, Shape

COALESCED = 32  # Elements in sequence that fill a memory transaction, whatever their type.
_FEWEST, _ELEMENTWISE, _LOOPED = 128, 1024, 2048  # Elements of a block.
_TRITON_MAX = 1 << 20
_MAX_WARPS, _OF_A_ROW = 16, 16
_LEAST_TILE = 16  # What `tl.dot` takes.
_SHARED_BYTES = 96 * 1024  # Every GPU from Ampere on has this much for a program.
# Rows, columns and depth of a tile; warps; stages; and its rough speed on an H100, which only ranks the tiles.
_HALF_TILES = (
    *((128, 128, 64, 4, 3, 700), (128, 128, 64, 8, 3, 680), (128, 256, 64, 8, 3, 600), (128, 64, 64, 4, 3, 480)),
    *((64, 128, 64, 4, 4, 470), (64, 64, 64, 4, 4, 360), (64, 32, 128, 4, 3, 200), (16, 32, 128, 2, 4, 70)),
)
_SPLIT_TILES = (
    *((64, 128, 32, 4, 3, 94), (64, 64, 32, 4, 3, 87), (64, 64, 64, 4, 3, 82), (128, 64, 32, 4, 3, 80)),
    *((64, 128, 32, 4, 2, 79), (64, 32, 64, 4, 3, 58), (32, 32, 64, 2, 3, 40), (16, 32, 64, 2, 3, 30)),
)
_FEW_ROWS = 8  # Up to here, a program may take one row and do without tensor cores.
_COLUMNS_OF_ONE_ROW = {True: ((2, 1024), (8, 512)), False: ((16, 256), (64, 64))}  # By whether depth is contiguous.


def power_of_two(size: int) -> int:
    """The least that is not below `size`."""
    return 1 << max(size - 1, 0).bit_length()


def programs(dimensions: Sequence[Dimension], extents: Sequence[int], blocks: Sequence[int]) -> int:
    sizes = zip(dimensions, extents, blocks)
    return math.prod(-(-max(extent, 0) // block) for each, extent, block in sizes if each.kind == "grid")


def loop_shapes(function: Function, extents: Sequence[int], processors: int, every: bool) -> list[Shape]:
    """The heuristic's choice, and with `every`, its rivals after it."""
    vector = 8 if any(dtype.itemsize == 2 for dtype in function.pointers) else 4  # Elements in 16 bytes.
    first = _Growth(function.dimensions, extents, processors).shape(1, vector)
    if not every:
        return [first]
    others = (_Growth(function.dimensions, extents, processors).shape(scale, vector) for scale in (0.25, 0.5, 2, 4))
    warps = [count for count in (first.warps // 2, first.warps * 2) if 1 <= count <= _MAX_WARPS]
    return list(dict.fromkeys([first, *others, *(Shape(first.blocks, count) for count in warps)]))


def coarsened(dimensions: Sequence[Dimension], extents: Sequence[int], shape: Shape, max_programs: int) -> Shape:
    """With blocks as large as Triton allows, if that is what it takes to have few programs."""
    growth = _Growth(dimensions, extents, max_programs // 2)
    growth.blocks = list(shape.blocks)
    growth.grow([number for number, each in enumerate(dimensions) if each.kind == "grid"], _TRITON_MAX, keep_busy=True)
    return replace(shape, blocks=tuple(growth.blocks))


def tile_shapes(function: Function, batches: int, extents: Sequence[int], processors: int) -> list[Shape]:
    """The likeliest to be fastest come first."""
    costs: dict[Shape, float] = {}
    if function.takes_single_rows and extents[0] <= _FEW_ROWS:
        for sides in _COLUMNS_OF_ONE_ROW[function.dimensions[2].is_contiguous]:
            costs[Shape((1, *map(min, sides, map(power_of_two, extents[1:]))), 4)] = 0
    for *tile, warps, stages, rate in _SPLIT_TILES if function.is_split else _HALF_TILES:
        rows, columns, depth = (min(side, tile_side(size)) for side, size in zip(tile, extents))
        tiles = batches * -(-extents[0] // rows) * -(-extents[1] // columns)
        shape = Shape((rows, columns, depth), min(warps, max(rows * columns // 256, 2)), stages)
        cost = -(-tiles // processors) * tile[0] * tile[1] / rate
        costs[shape] = min(cost, costs.get(shape, cost))
    return sorted(costs, key=costs.__getitem__)


def tile_side(extent: int) -> int:
    return max(power_of_two(extent), _LEAST_TILE)


def attention_shapes(mask_blocks: tuple[int, int], features: int, columns: int, itemsize: int) -> list[Shape]:
    """Tiles of queries and keys that lie within one block of the mask, the largest first."""
    shapes = []
    for tile in (128, 64), (64, 64), (64, 32), (32, 32), (_LEAST_TILE, _LEAST_TILE):
        rows, keys = map(math.gcd, tile, mask_blocks)
        held = (rows + keys) * features + keys * tile_side(columns) + rows * keys
        if 2 * held * itemsize <= _SHARED_BYTES or tile[0] == _LEAST_TILE:
            shapes.append(Shape((rows, keys, tile_side(columns)), 4, 2 if tile[0] > _LEAST_TILE else 1))
    return list(dict.fromkeys(shapes))


class _Growth:
    """Blocks start at 1 and are doubled, those first that gain most by it."""

    def __init__(self, dimensions: Sequence[Dimension], extents: Sequence[int], processors: int) -> None:
        self.dimensions, self.extents, self.processors = dimensions, extents, processors
        self.limits = list(map(power_of_two, extents))
        self.blocks = [limit if each.kind == "whole" else 1 for each, limit in zip(dimensions, self.limits)]

    def shape(self, scale: float, vector: int) -> Shape:
        """A thread takes one vector of elements, but several of a row that is held whole, so that fewer warps meet."""
        deepest_first = list(enumerate(self.dimensions))[::-1]
        contiguous = [number for number, each in deepest_first if each.is_contiguous]
        grid, loops = ([number for number, each in deepest_first if each.kind == kind] for kind in ("grid", "loop"))
        self.grow(contiguous, _LOOPED, widest=COALESCED)
        self.grow([each for each in grid if each in contiguous], _ELEMENTWISE * scale, keep_busy=True)
        self.grow([each for each in loops if each in contiguous], _LOOPED * scale)
        self.grow(loops, _LOOPED * scale)
        self.grow(grid, _ELEMENTWISE * scale, keep_busy=True)
        self.grow(grid, _FEWEST)
        elements = max(map(self.elements, range(len(self.blocks))), default=1)
        is_busy = programs(self.dimensions, self.extents, self.blocks) >= 2 * self.processors
        if is_busy and any(each.kind == "whole" and each.is_contiguous for each in self.dimensions):
            return Shape(tuple(self.blocks), min(max(elements // (32 * _OF_A_ROW), 1), _MAX_WARPS))
        return Shape(tuple(self.blocks), min(max(1, min(elements // 128, 4), elements // (32 * vector)), _MAX_WARPS))

    def grow(
        self, numbers: Sequence[int], max_elements: float, widest: int = _TRITON_MAX, keep_busy: bool = False
    ) -> None:
        growing = list(numbers)
        while growing:
            for number in growing[:]:
                self.blocks[number] *= 2
                fits = self.blocks[number] <= min(self.limits[number], widest)
                is_idle = keep_busy and programs(self.dimensions, self.extents, self.blocks) < 2 * self.processors
                if not fits or is_idle or self.elements(number) > max_elements:
                    self.blocks[number] //= 2
                    growing.remove(number)

    def elements(self, number: int) -> int:
        """Of the largest value that has this dimension."""
        return self.outside(number) * self.inside(number)

    def outside(self, number: int) -> int:
        parent = self.dimensions[number].parent
        return 1 if parent is None else self.blocks[parent] * self.outside(parent)

    def inside(self, number: int) -> int:
        children = (child for child, each in enumerate(self.dimensions) if each.parent == number)
        return self.blocks[number] * max(map(self.inside, children), default=1)
