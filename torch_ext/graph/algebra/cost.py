"""What graph nodes cost once the planner has fused them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from ...sparsity.operators import kiln
from ...torch_compat import hint_of
from ...units import LAUNCH
from ..nodes import base_of, is_elementwise, is_view
from ..values import is_plain, value_of
from .lifting import ADDED_PRODUCTS, PRODUCTS, REDUCTIONS

aten = torch.ops.aten
_GENERATED = frozenset({aten.full.default, aten.eye.default, aten.eye.m, aten.mse_loss_backward.default})
_DEEPEST_VIEW = 8


@dataclass(frozen=True)
class Cost:
    products: int = 0  # Multiply-adds.
    operations: int = 0
    bytes: int = 0
    launches: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.products + other.products,
            self.operations + other.operations,
            self.bytes + other.bytes,
            self.launches + other.launches,
        )

    @property
    def flops(self) -> int:
        return 2 * self.products + self.operations

    @property
    def work(self) -> int:
        return self.products + self.operations + self.bytes

    @property
    def total(self) -> int:
        return self.work + LAUNCH * self.launches


def elements(node: Node) -> int:
    return math.prod(map(hint_of, value_of(node).shape))


def stored_bytes(node: Node) -> int:
    """Elements that an expansion repeats count once."""
    value = value_of(node)
    return value.itemsize * math.prod(hint_of(n) for n, step in zip(value.shape, value.stride()) if hint_of(step))


def _is_computed_in_place(node: Node) -> bool:
    return is_elementwise(node) or node.target in _GENERATED


def is_fused(node: Node) -> bool:
    """Whether it is never stored, since its readers compute its elements as they need them."""
    node = base_of(node)

    def is_read_by_elements(source: Node, depth: int) -> bool:
        return all(
            depth < _DEEPEST_VIEW and is_read_by_elements(user, depth + 1)
            if is_view(user)
            else _is_computed_in_place(user) or user.target in REDUCTIONS or user.target is aten.dot.default
            for user in source.users
        )

    return _is_computed_in_place(node) and is_read_by_elements(node, 0)


def cost_of(nodes: Iterable[Node]) -> Cost:
    return sum(map(_node_cost, nodes), Cost())


def _node_cost(node: Node) -> Cost:
    if node.op != "call_function" or is_view(node) or not is_plain(node):
        return Cost()
    sources = [source for source in node.all_input_nodes if is_plain(source)]
    moved = sum(stored_bytes(each) for each in sources if not is_fused(each)) + stored_bytes(node) * (
        not is_fused(node)
    )
    if node.target in PRODUCTS or node.target in ADDED_PRODUCTS:
        left = node.args[-2]
        assert isinstance(left, Node)
        return Cost(elements(node) * hint_of(value_of(left).shape[-1]), 0, moved, 1)
    if node.target is aten.trace.default:
        length = min(map(hint_of, value_of(sources[0]).shape))
        return Cost(0, length, length * value_of(node).itemsize, 1)
    if node.target is aten.diagonal_copy.default:
        return Cost(bytes=2 * stored_bytes(node))
    if node.target in REDUCTIONS:
        return Cost(0, elements(sources[0]), moved, 1)
    if node.target is kiln.densify.default:
        return Cost(0, 0, stored_bytes(node) + 3 * stored_bytes(sources[0]), 1)
    is_free = node.target in (aten.clone.default, aten.full.default)
    return Cost(0, elements(node) * (not is_free), moved)
