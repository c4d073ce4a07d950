"""Every lowering, by operator."""

from collections.abc import Mapping

from ..torch_compat import OpOverload
from . import (
    activations,
    arithmetic,
    assembly,
    attention,
    bags,
    convolution,
    creation,
    generation,
    indexing,
    losses,
    matmul,
    normalization,
    packed,
    padding,
    pooling,
    prims,
    recurrent,
    reductions,
    scatter,
    searching,
    sparse,
    special,
    views,
)
from .registry import Lowering

_FAMILIES = (
    *(activations, arithmetic, assembly, attention, convolution, creation, indexing),
    *(losses, matmul, normalization, padding, pooling, prims, reductions, scatter, searching, special, views),
    *(bags, generation, packed, recurrent, sparse),
)
LOWERINGS: Mapping[OpOverload, Lowering] = {
    operator: lowering for family in _FAMILIES for operator, lowering in family.lowers.items()
}
