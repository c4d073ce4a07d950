"""Triton for indices and masks, and a bound on every index, which tells whether 32 bits will do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..ir.index import (
    Atom,
    Axis,
    Index,
    Lookup,
    Operation,
    SizeText,
    Symbol,
    at_most,
    atoms_of,
    bound,
    is_size,
    product,
    rebuild,
    render,
    size_text,
    substitute,
    terms_of,
    total,
)
from ..ir.scalar import Scalar
from ..ir.tensor import dense_strides
from ..planning.nest import spread
from .code import Code, Parameters, Term, blocks_of, grouped
from .levels import Block


class Indices:
    def __init__(self, code: Code, parameters: Parameters, blocks: Sequence[Block]) -> None:
        self.code, self.parameters, self.blocks = code, parameters, list(blocks)
        self.rank = max((len(block.path) for block in blocks), default=0)
        self.terms: dict[Scalar | Axis, Term] = {}
        self.masks: dict[Block, list[Term]] = {}  # Together they say which lanes are in use.
        self._flat: list[tuple[Axis, dict[Axis, Index]]] = []
        self._reach: set[Index] = set()

    def size_name(self, block: Block) -> str:
        return f"B{self.blocks.index(block)}"

    def lanes(self, block: Block) -> str:
        place = ", ".join(":" if dim == len(block.path) - 1 else "None" for dim in range(self.rank))
        return f"tl.arange(0, {self.size_name(block)})" + (f"[{place}]" if self.rank > 1 else "")

    def shape(self, blocks: Iterable[Block]) -> str:
        sizes = {len(block.path) - 1: self.size_name(block) for block in blocks}
        return f"[{', '.join(sizes.get(dim, '1') for dim in range(self.rank))}]" if sizes else "[]"

    def open(self, block: Block, position: str, is_full: bool = False) -> None:
        """`position` is the text of the block's lanes. With `is_full`, all of them are in use."""
        lanes = self.terms[block.position] = self.code.define(position, frozenset([block]), "i")
        extent = self.index(block.position.extent)
        if is_full:
            self.masks[block] = []
        else:
            inside = self.code.define(f"{lanes.text} < {extent.text}", blocks_of([lanes, extent]), "m")
            self.masks[block] = [*self.mask_parts(extent.blocks), inside]

    def bind(self, block: Block, axes: Sequence[Axis]) -> None:
        position = self.terms[block.position]
        for axis, stride in zip(axes, dense_strides([axis.extent for axis in axes])):
            text = position.text if stride == 1 else f"{position.text} // {grouped(self.index(stride))}"
            text = text if axis is axes[0] else f"{text} % {grouped(self.index(axis.extent))}"
            self.terms[axis] = position if text == position.text else self.code.define(text, position.blocks, "i")
        if len(axes) > 1:
            self._flat.append((block.position, spread(block.position, axes)))

    def mask_parts(self, blocks: Iterable[Block]) -> list[Term]:
        ordered = sorted(blocks, key=self.blocks.index)
        return list(dict.fromkeys(part for block in ordered for part in self.masks[block]))

    def mask(self, blocks: Iterable[Block], *others: Term) -> Term | None:
        parts = [*self.mask_parts(blocks), *others]
        if len(parts) < 2:
            return parts[0] if parts else None
        return self.code.define(" & ".join(part.text for part in parts), blocks_of(parts), "m")

    def index(self, index: Index) -> Term:
        self._reach.add(self._magnitude(index))
        for position, values in self._flat:  # Dense operands need none of the divisions that part the axes.
            if not isinstance(index, int) and not index.axes.isdisjoint(values):
                flat = substitute(index, values)
                if not any(isinstance(atom, Operation) and position in atom.axes for atom in atoms_of(flat)):
                    index = flat
        used: list[Term] = []

        def atom_text(atom: Atom) -> str:
            used.append(self._atom(atom))
            return used[-1].text

        return Term(render(index, atom_text), blocks_of(used))

    def _atom(self, atom: Atom) -> Term:
        match atom:
            case Symbol():
                return Term(self.parameters.name(atom))
            case Axis():
                return self.terms[atom]
            case Lookup():
                value = self.terms[atom.value]
                return self.code.define(f"{value.text}.to(INDEX)", value.blocks, "i")
        assert isinstance(atom, Operation)
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.kind != "//":
            text = f"tl.{atom.kind}imum({left.text}, {right.text})"
        elif at_most(0, atom.left):
            text = f"{grouped(left)} // {grouped(right)}"
        else:
            text = f"floor_quotient({left.text}, {right.text})"
        return self.code.define(text, blocks_of([left, right]), "i")

    def _magnitude(self, index: Index) -> Index:
        """Over symbols that stand for their absolute values."""
        return total(abs(k) * product(map(self._largest, atoms)) for atoms, k in terms_of(index).items())

    def _largest(self, atom: Atom) -> Index:
        if isinstance(atom, Axis | Lookup):
            limit = bound(atom.extent, upper=True)
            return self._magnitude(atom.extent if limit is None else limit)
        if not isinstance(atom, Operation):
            return atom
        left, right = self._magnitude(atom.left), self._magnitude(atom.right)
        if atom.kind != "//":
            return left + right
        return left // right + 1 if right == atom.right and is_size(right) else left

    @property
    def reach(self) -> SizeText:
        fixed = max((size for size in self._reach if isinstance(size, int)), default=0)
        others = sorted((size for size in self._reach if not isinstance(size, int)), key=render)
        return (
            f"max({fixed}, {', '.join(str(size_over(size, self.parameters)) for size in others)})" if others else fixed
        )


def size_over(size: Index, parameters: Parameters) -> SizeText:
    """For Python to evaluate, over the function's own names for the symbols."""

    def rename(atom: Atom) -> Index:
        assert isinstance(atom, Symbol)
        return replace(atom, name=parameters.name(atom))

    return size_text(rebuild(size, rename))
