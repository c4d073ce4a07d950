"""Places a graph's nodes in rows, so that every edge runs downwards and is as short and straight as is easy."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

import networkx

WIDEST_ROW = 6
_SWEEPS = 4


def place(operands: Mapping[str, Sequence[str]]) -> dict[str, tuple[float, int]]:
    """Each node's column and row; nodes of a row are at least a column apart. A node must come after its operands."""
    users: dict[str, list[str]] = {name: [] for name in operands}
    for name, sources in operands.items():
        for source in sources:
            users[source].append(name)
    rows = _rows(operands, users)
    row_of = {name: number for number, row in enumerate(rows) for name in row}
    columns = {name: position - (len(row) - 1) / 2 for row in rows for position, name in enumerate(row)}

    def wish(name: str) -> float:
        """Near neighbours pull hardest, and the middle pulls a little, or a long graph would drift sideways."""
        others = [*operands[name], *users[name]]
        weights = [abs(row_of[other] - row_of[name]) ** -2 for other in others]
        return statistics.fmean([0, *(columns[other] for other in others)], [0.1, *weights])

    for sweep in range(_SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            wishes = {name: wish(name) for name in row}
            row.sort(key=wishes.__getitem__)
            columns.update(zip(row, _spread([wishes[name] for name in row])))
    leftmost = min(columns.values(), default=0)
    return {name: (columns[name] - leftmost, row_of[name]) for name in operands}


def _rows(operands: Mapping[str, Sequence[str]], users: Mapping[str, Sequence[str]]) -> list[list[str]]:
    depth: dict[str, int] = {}
    for name, sources in operands.items():
        depth[name] = max((depth[source] + 1 for source in sources), default=0)
    for name in reversed(depth):  # A weight belongs beside its layer, not at the top.
        depth[name] = min((depth[user] - 1 for user in users[name]), default=depth[name])
    parts = _parts(operands)
    layers: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, level in depth.items():
        layers[parts[name], level].append(name)
    ordered = (layers[level] for level in sorted(layers))
    return [layer[start : start + WIDEST_ROW] for layer in ordered for start in range(0, len(layer), WIDEST_ROW)]


def _parts(operands: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Numbers the unconnected parts, largest first. Drawn one below the other, they do not tangle."""
    parts = networkx.connected_components(networkx.from_dict_of_lists(operands))
    return {name: number for number, part in enumerate(sorted(parts, key=len, reverse=True)) for name in part}


def _spread(wishes: Sequence[float]) -> list[float]:
    """The nearest columns that keep the order and stay one apart: neighbours that collide move as a block."""
    blocks: list[list[float]] = []
    for position, wish in enumerate(wishes):
        blocks.append([wish - position])
        while len(blocks) > 1 and statistics.fmean(blocks[-2]) > statistics.fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = (statistics.fmean(block) for block in blocks for _ in block)
    return [start + position for position, start in enumerate(starts)]
