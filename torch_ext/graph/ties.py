"""Finds the embedding tables that are also a linear layer's weight, so that both can read one copy."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from .layers import Layer, layer_of
from .literals import FLOATS
from .nodes import first_input
from .values import is_plain, value_of
from .views import PERMUTES, permutation_of

aten = torch.ops.aten


def origin_of(weight: Node) -> tuple[Node, bool]:
    """The tensor that this one is a cast or a transpose of, as under autocast, and whether it is transposed."""
    if not _casts_or_transposes(weight):
        return weight, False
    origin, is_transposed = origin_of(first_input(weight))
    return origin, is_transposed != (weight.target in PERMUTES and permutation_of(weight) == [1, 0])


def forms_of(origin: Node) -> Iterator[Node]:
    """It, and all that `origin_of` leads back to it."""
    yield origin
    for user in filter(_casts_or_transposes, origin.users):
        yield from forms_of(user)


def _casts_or_transposes(node: Node) -> bool:
    if node.target not in (*PERMUTES, aten._to_copy.default) or not all(map(is_plain, (node, first_input(node)))):
        return False
    result, source = value_of(node), value_of(first_input(node))
    if node.target in PERMUTES:
        return result.ndim == 2
    return result.device == source.device and {result.dtype, source.dtype} <= FLOATS


def _transposes_of(matrix: Node) -> list[Node]:
    origin, is_transposed = origin_of(matrix)
    return [each for each in forms_of(origin) if origin_of(each)[1] != is_transposed]


def tied_layer(table: Node) -> Layer | None:
    """The first linear layer whose weight is this embedding table, transposed."""
    uses = ((each, layer_of(user, anywhere=True)) for each in _transposes_of(table) for user in each.users)
    return next((layer for weight, layer in uses if layer and layer.weight is weight), None)


def is_tied(layer: Layer) -> bool:
    return any(user.target is aten.embedding.default for each in _transposes_of(layer.weight) for user in each.users)
