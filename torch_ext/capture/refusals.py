"""Finds calls that eager refuses. Fake tensors skip many of ATen's checks on types and arguments, so ATen is asked."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from ..graph.nodes import is_aten, is_pure, is_view, leaves_in, source_line
from ..graph.values import is_plain
from ..lowering.attention import GPU_ATTENTION
from ..lowering.table import LOWERINGS
from ..torch_compat import decomposition_of, hint_of, outside_compilation
from .eager import NeedsEager

_SMALL = 8  # Up to here an integer may be a dimension or a flag, and is left as it is.
_REFUSALS = (RuntimeError, ValueError, IndexError, TypeError)


def require_accepted(graph: Graph) -> None:
    """Raises NeedsEager, so that the caller gets eager's own exception, after the effects that precede it."""
    calls: dict[tuple[Any, str], tuple[Node, Any]] = {}
    for node in filter(_may_be_generated, graph.nodes):
        arguments = map_arg((node.args, node.kwargs), _described)
        calls.setdefault((node.target, repr(arguments)), (node, arguments))
    with outside_compilation(), warnings.catch_warnings(action="ignore"):
        for node, arguments in calls.values():
            # A smaller call is cheap, and nearly always accepted. The others rule out sizes and values as the cause.
            attempts = (_shrinking(node), 0), (int, 0), (int, 1)
            if all(error := _refusal(node.target, arguments, *attempt) for attempt in attempts):
                raise NeedsEager(f"Eager refuses {node.target}: {error}", source_line(node))


def _may_be_generated(node: Node) -> bool:
    """What stays in ATen raises by itself. Backward and GPU attention kernels trust their operands: a probe crashes."""
    if not is_aten(node) or not is_pure(node) or is_view(node) or node.meta.get("partitioner_tag") == "is_backward":
        return False
    target: Any = node.target
    if target in GPU_ATTENTION or any(word in str(target) for word in ("backward", "unsafe", "as_strided")):
        return False
    return (target in LOWERINGS or decomposition_of(target) is not None) and all(map(_is_known, node.all_input_nodes))


def _is_known(node: Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        return is_plain(node) and not value.is_meta and 0 not in map(hint_of, value.shape)
    return isinstance(value, torch.SymInt) and isinstance(hint_of(value), int)


class _Operand:
    def __init__(self, fake: Tensor) -> None:
        self.shape, self.dtype, self.device = list(map(hint_of, fake.shape)), fake.dtype, fake.device

    def __repr__(self) -> str:
        return repr(vars(self))


def _described(node: Node) -> Any:
    value = node.meta["val"]
    return _Operand(value) if isinstance(value, Tensor) else hint_of(value)


def _shrinking(node: Node) -> Callable[[int], int]:
    """Makes the sizes of the operands and results small. Equal ones stay equal, and the others keep their order."""
    values = leaves_in([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    hints = (hint_of(size) for each in values if isinstance(each, Tensor) for size in each.shape)
    sizes = {size for size in hints if isinstance(size, int)}
    smaller = {size: rank for rank, size in enumerate(sorted(size for size in sizes if size > _SMALL), _SMALL + 1)}
    return lambda size: smaller.get(size, size)


def _refusal(operator: Any, arguments: Any, resize: Callable[[int], int], integer: int) -> Exception | None:
    """`integer` fills the integer operands: 0 is a valid index, and 1 a valid divisor."""

    def made(leaf: Any) -> Any:
        if not isinstance(leaf, _Operand):
            return resize(leaf) if type(leaf) is int else leaf
        value = 0.5 if leaf.dtype.is_floating_point else integer
        return torch.full(list(map(resize, leaf.shape)), value, dtype=leaf.dtype, device=leaf.device)

    args, kwargs = map_aggregate(arguments, made)
    try:
        operator(*args, **kwargs)
    except _REFUSALS as error:
        return error
    return None
