"""Loop orders that follow memory, and layouts that follow loop orders."""

from collections.abc import Sequence

from ..ir.index import Axis, Index, axes_of, hint, substitute
from ..ir.scalar import Load, Scalar, walk
from ..ir.tensor import Buffer, Shape, Stage, dense_strides


def typical_stride(offset: Index, axis: Axis, steps: int = 1) -> int:
    return abs(hint(substitute(offset, {axis: steps})) - hint(offset)) if axis in axes_of(offset) else 0


def heaviest_first(value: Scalar, store: tuple[Buffer, Index] | None = None) -> list[Index]:
    """The offsets that a nest uses, by the bytes behind them. The store wins a tie: scattering is the dearer."""
    accesses = [store] if store else []
    accesses += [(node.buffer, node.offset) for node in walk(value) if isinstance(node, Load)]

    def weight(access: tuple[Buffer, Index]) -> int:
        buffer, offset = access
        reach = 1
        for axis in axes_of(offset):
            reach *= max(hint(axis.extent), 1)
        return min(reach, hint(buffer.elements)) * buffer.dtype.itemsize

    return [offset for _, offset in sorted(accesses, key=weight, reverse=True)]


def order_axes(axes: Sequence[Axis], offsets: Sequence[Index]) -> tuple[Axis, ...]:
    """Larger strides go outside. The first offset that moves along both of two axes decides between them."""
    if len(axes) < 2:
        return tuple(axes)
    strides = {axis: [typical_stride(offset, axis) for offset in offsets] for axis in axes}
    order: list[Axis] = []
    for axis in axes:
        place = len(order)
        for earlier in reversed(range(len(order))):
            pairs = zip(strides[axis], strides[order[earlier]])
            lead = next((mine - theirs for mine, theirs in pairs if mine and theirs and mine != theirs), 0)
            if lead < 0:
                break
            if lead > 0:
                place = earlier
        order.insert(place, axis)
    return tuple(order)


def strides_following(buffer: Buffer, stage: Stage, order: Sequence[Axis]) -> Shape:
    """Dense strides under which the stage writes in sequence."""

    def depth(dim: int) -> int:
        return min((order.index(axis) for axis in axes_of(stage.indices[dim])), default=-1)

    dims = range(len(buffer.shape))
    # A dimension that this stage does not move along, as in one part of a stack, stays where it is.
    moving = iter(sorted((dim for dim in dims if depth(dim) >= 0), key=depth))
    return dense_strides(buffer.shape, [next(moving) if depth(dim) >= 0 else dim for dim in dims])
