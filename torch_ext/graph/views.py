"""The families of view operators, and one description for each family."""

import operator
from typing import NamedTuple

import torch
from torch.fx import Node

from .nodes import argument, first_input
from .values import is_static, value_of

aten = torch.ops.aten

RESHAPES = frozenset({aten.view.default, aten._unsafe_view.default})
SQUEEZES = frozenset({aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims})
PERMUTES = frozenset({aten.permute.default, aten.transpose.int, aten.t.default})
SPLITS = frozenset({aten.split.Tensor, aten.split_with_sizes.default})
ALIASES = frozenset({aten.alias.default, aten.detach.default})
# Views that give one tensor and only choose and arrange elements, unlike `conj` or a change of dtype.
SIMPLE_VIEWS = RESHAPES | SQUEEZES | PERMUTES | ALIASES | {aten.expand.default, aten.slice.Tensor, aten.select.int}


class Window(NamedTuple):
    """The elements from `start` up to `stop` along one dimension of `source`."""

    source: Node
    dim: int
    start: int
    stop: int


def dim_of(node: Node) -> int:
    """The `dim` argument, counted from the front of the first argument."""
    return argument(node, "dim") % max(value_of(first_input(node)).ndim, 1)


def permutation_of(node: Node) -> list[int]:
    rank = value_of(node).ndim
    if node.target is aten.permute.default:
        return [dim % rank for dim in argument(node, "dims")]
    order = list(range(rank))
    if rank > 1:
        a, b = argument(node, "dim0", 0), argument(node, "dim1", 1)
        order[a], order[b] = order[b], order[a]
    return order


def window_of(node: Node) -> Window | None:
    """Describe a slice with step 1 or a piece of a split, if the dimension that it cuts has a static size."""
    if node.target is aten.slice.Tensor:
        source, dim = first_input(node), dim_of(node)
        size, start, stop = value_of(source).shape[dim], argument(node, "start"), argument(node, "end")
        if argument(node, "step") != 1 or not is_static([x for x in (size, start, stop) if x is not None]):
            return None
        start, stop, _ = slice(start, stop).indices(size)
        return Window(source, dim, start, max(start, stop))
    if node.target is operator.getitem and (split := first_input(node)).target in SPLITS:
        dim, index = dim_of(split), node.args[1]
        sizes = [piece.shape[dim] for piece in split.meta["val"]]
        if isinstance(index, int) and is_static(sizes):
            start = sum(sizes[:index])
            return Window(first_input(split), dim, start, start + sizes[index])
    return None


def position_of(node: Node) -> Window | None:
    """Describe a select or a piece of an unbind as the window of one element whose dimension it drops."""
    if node.target is aten.select.int:
        cut, index = node, argument(node, "index")
    elif node.target is operator.getitem and first_input(node).target is aten.unbind.int:
        cut, index = first_input(node), node.args[1]
    else:
        return None
    source, dim = first_input(cut), dim_of(cut)
    size = value_of(source).shape[dim]
    return Window(source, dim, index % size, index % size + 1) if is_static([size, index]) else None
