"""Copies of scalar expressions, with their axes replaced."""

from collections.abc import Mapping

from .index import Atom, Axis, Index, Lookup, rebuild
from .scalar import Access, Rewrite, Scalar, both


class Rewriter:
    """Replaces axes throughout an expression and hands each rebuilt node to `finish`, inputs first."""

    def __init__(self, axes: Mapping[Axis, Index], finish: Rewrite = lambda node: node) -> None:
        self._axes, self._finish = axes, finish
        self._done: dict[Scalar, Scalar] = {}

    def scalar(self, node: Scalar) -> Scalar:
        if node not in self._done:
            rebuilt = node.over(tuple(map(self.scalar, node.operands)), tuple(map(self.index, node.indices)))
            self._done[node] = self._finish(rebuilt)
        return self._done[node]

    def index(self, index: Index) -> Index:
        return rebuild(index, self._atom)

    def _atom(self, atom: Atom) -> Index:
        if isinstance(atom, Lookup):
            return Lookup(self.scalar(atom.value), atom.extent)
        return self._axes.get(atom, atom) if isinstance(atom, Axis) else atom


def masked(value: Scalar, mask: Scalar | None) -> Scalar:
    """The same value where the mask holds; elsewhere it touches no memory."""

    def guard(node: Scalar) -> Scalar:
        if isinstance(node, Access) and (combined := both(mask, node.mask)) is not None:
            return node.over((combined,), node.indices)
        return node

    return value if mask is None else Rewriter({}, guard).scalar(value)
