"""Which nodes to optimize together. Work is only saved where a node's last reader goes, so regions own their nodes."""

from collections import deque
from collections.abc import Sequence

import torch
from torch.fx import Node

from ...sparsity.operators import kiln
from ...torch_compat import hint_of
from ..editor import checkpoint_of
from ..fill_values import FillValues, is_unreduced_loss
from ..nodes import is_view
from ..values import has_plain_operands, is_plain, value_of
from .cost import elements
from .lifting import ADDED_PRODUCTS, ADDITIONS, DIAGONALS, LIFTS, PRODUCTS, REDUCTIONS, WINDOWS, is_guarded_quotient

aten = torch.ops.aten
MATMULS = PRODUCTS | ADDED_PRODUCTS
SHRINKING = MATMULS | REDUCTIONS | WINDOWS
ROOTS = SHRINKING | ADDITIONS
_MAX_NODES = 64
_MAX_ROOTS = 8


def spreads_out(node: Node) -> bool:
    """Whether it is larger than all that it is made from, as an outer product is."""
    if node.target in (aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor) and is_plain(node):
        return all(elements(source) < elements(node) for source in node.all_input_nodes if is_plain(source))
    return node.target is kiln.densify.default


class Regions:
    def __init__(self, fill_values: FillValues | None) -> None:
        self._fill_values = fill_values

    def is_liftable(self, node: Node) -> bool:
        """Half precision is left alone: each of its roundings is the user's."""
        has_lift = is_guarded_quotient(node) if node.target is aten.masked_fill.Scalar else node.target in LIFTS
        if not has_lift and not self.is_sparse(node):
            return False
        if not is_plain(node) or not has_plain_operands(node) or 0 in map(hint_of, value_of(node).shape):
            return False
        values = [source.meta["val"] for source in node.all_input_nodes]
        if any(
            isinstance(each, torch.SymFloat)
            or (isinstance(each, torch.Tensor) and hint_of(each.numel()) == 0 and node.target in LIFTS)
            for each in values
        ):
            return False
        return value_of(node).dtype in (torch.float32, torch.float64)

    def is_sparse(self, node: Node) -> bool:
        return bool(self._fill_values and self._fill_values.of(node))

    def owned_by(self, roots: Sequence[Node]) -> list[Node]:
        """The nodes that only the roots need, nearest first. A sparse matrix costs nothing to read again."""
        inside, pending = dict.fromkeys(roots), deque(source for root in roots for source in root.all_input_nodes)
        dtype, checkpoint = value_of(roots[0]).dtype, checkpoint_of(roots[0])
        while pending and len(inside) < _MAX_NODES:
            node = pending.popleft()
            if node in inside or not self.is_liftable(node) or value_of(node).dtype != dtype:
                continue
            if all(user in inside for user in node.users) and checkpoint_of(node) == checkpoint:
                inside[node] = None
                pending.extend(node.all_input_nodes)
        return list(inside)[len(roots) :]

    def free_to_open(self, region: Sequence[Node]) -> set[Node]:
        """Shared nodes below a region that compute nothing: seeing through them costs nobody."""
        found: set[Node] = set()
        pending = [source for node in region for source in node.all_input_nodes]
        while pending:
            node = pending.pop()
            is_free = is_view(node) or node.target in (*DIAGONALS, aten.full.default, aten.clone.default)
            if (
                node not in found
                and node not in region
                and (is_free or self.is_sparse(node))
                and self.is_liftable(node)
            ):
                found.add(node)
                pending += node.all_input_nodes if is_free else ()
        return found

    def readers_of(self, shared: Node) -> list[Node]:
        """The roots that together could do without `shared`. Empty if anything else needs it."""
        roots: dict[Node, None] = {}
        seen, pending = {shared}, [shared]
        while pending:
            for user in pending.pop().users:
                if not self.is_liftable(user) or value_of(user).dtype != value_of(shared).dtype:
                    return []
                if user.target in SHRINKING and not is_unreduced_loss(user):
                    roots[user] = None
                elif user not in seen:
                    seen.add(user)
                    pending.append(user)
            if len(seen) > _MAX_NODES or len(roots) > _MAX_ROOTS:
                return []
        return list(roots)

    def is_promising(self, roots: Sequence[Node], opened: Sequence[Node]) -> bool:
        """A quick test that spares most of a network the search."""
        matmuls = sum(node.target in MATMULS for node in (*roots, *opened))
        if roots[0].target in ADDITIONS:
            return matmuls > 1 or any(node.target in DIAGONALS for node in opened)
        if matmuls > (roots[0].target in MATMULS):
            return True
        return roots[0].target not in WINDOWS and any(map(self._repeats_elements, opened))

    def _repeats_elements(self, node: Node) -> bool:
        if node.target in DIAGONALS or node.target is aten.full.default or self.is_sparse(node):
            return True
        if is_view(node) and node.target is not aten.expand.default:
            return False
        tensors = [source for source in node.all_input_nodes if is_plain(source)]
        has_number = any(not isinstance(each, Node) or each not in tensors for each in node.args[:2])
        return (has_number and not is_view(node)) or any(elements(source) < elements(node) for source in tensors)
