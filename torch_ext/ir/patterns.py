"""Indices that do not step evenly along an axis, but do the same in every block of lanes: `i // 2` or `i % 4`."""

from .index import Axis, Index, Lookup, Operation, atoms_of, substitute

PERIOD = 4  # The fewest lanes that a vector of floats has.
_ANY_NUMBER = 2**62


def lane_offsets(index: Index, axis: Axis, lanes: int) -> list[int] | None:
    """What each lane adds to the first lane's index, in any block that starts at a multiple of `lanes`."""
    for atom in atoms_of(index):
        if axis in atom.axes and (isinstance(atom, Lookup) or (isinstance(atom, Operation) and atom.kind != "//")):
            return None
    start = Axis(_ANY_NUMBER) * lanes
    first = substitute(index, {axis: start})
    offsets = [0]
    for lane in range(1, lanes):
        offset = substitute(index, {axis: start + lane}) - first
        if not isinstance(offset, int):
            return None
        offsets.append(offset)
    return offsets


def within_one_vector(index: Index, axis: Axis, lanes: int) -> list[int] | None:
    """The offsets, if one load at the first lane's index holds every lane's element."""
    offsets = lane_offsets(index, axis, lanes)
    return offsets if offsets and min(offsets) >= 0 and max(offsets) < lanes else None
