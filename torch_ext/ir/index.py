"""Integer expressions for sizes, strides and offsets.

An index is a plain `int` or a polynomial over atoms, always in one normal form, so `==` compares meaning. There is no
remainder atom: `x % d` is `x - d * (x // d)`, and a reshape followed by its inverse cancels like any other sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, TypeAlias

from ..runtime.sizes import SizeText as SizeText

if TYPE_CHECKING:
    from .scalar import Scalar

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"
NO_AXES: frozenset[Axis] = frozenset()
_QUOTIENTS_KEPT = 4096


class Expression:
    @property
    def terms(self) -> Terms:
        raise NotImplementedError

    @property
    def axes(self) -> frozenset[Axis]:
        raise NotImplementedError

    @property
    def is_size(self) -> bool:
        """Whether the value is known before a kernel starts."""
        raise NotImplementedError

    def __add__(self, other: Index) -> Index:
        return total((self, other))

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            return self if other == 1 else _normalize({atoms: k * other for atoms, k in self.terms.items()})
        result: dict[Monomial, int] = {}
        for left, j in self.terms.items():
            for right, k in other.terms.items():
                atoms = tuple(sorted(left + right, key=hash))
                result[atoms] = result.get(atoms, 0) + j * k
        return _normalize(result)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, divisor: Index) -> Index:
        return _floor_divide(self, divisor)

    def __rfloordiv__(self, numerator: Index) -> Index:
        return _floor_divide(numerator, self)

    def __mod__(self, divisor: Index) -> Index:
        return self - self // divisor * divisor

    def __rmod__(self, numerator: Index) -> Index:
        return numerator - numerator // self * self

    def __repr__(self) -> str:
        return render(self)


Index: TypeAlias = int | Expression


class Polynomial(Expression):
    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    @property
    def terms(self) -> Terms:
        return self._terms

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return NO_AXES.union(*(atom.axes for atoms in self._terms for atom in atoms))

    @cached_property
    def is_size(self) -> bool:
        return all(atom.is_size for atoms in self._terms for atom in atoms)

    def __hash__(self) -> int:
        return hash(frozenset(self._terms.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._terms == other._terms


class Atom(Expression):
    @property
    def terms(self) -> Terms:
        return {(self,): 1}

    @property
    def is_size(self) -> bool:
        return False


@dataclass(frozen=True, repr=False)
class Symbol(Atom):
    """An integer that arrives at run time. The hint, its value when traced, only guides costs."""

    name: str
    hint: int
    minimum: int | None = 0

    @property
    def axes(self) -> frozenset[Axis]:
        return NO_AXES

    @property
    def is_size(self) -> bool:
        return True


@dataclass(frozen=True, eq=False, repr=False)
class Axis(Atom):
    """A loop variable, from 0 up to its extent. The extent may depend on outer axes; below 1 the loop is empty."""

    extent: Index

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset((self,))


@dataclass(frozen=True, repr=False)
class Lookup(Atom):
    """An index read from data, already known to lie below `extent`."""

    value: Scalar
    extent: Index

    @property
    def axes(self) -> frozenset[Axis]:
        return self.value.axes


@dataclass(frozen=True, repr=False)
class Operation(Atom):
    """`//` by a positive size, `min` or `max`."""

    kind: str
    left: Index
    right: Index

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return axes_of(self.left) | axes_of(self.right)

    @cached_property
    def is_size(self) -> bool:
        return is_size(self.left) and is_size(self.right)


def terms_of(index: Index) -> Terms:
    return {(): index} if isinstance(index, int) else index.terms


def axes_of(index: Index) -> frozenset[Axis]:
    return NO_AXES if isinstance(index, int) else index.axes


def is_size(index: Index) -> bool:
    return isinstance(index, int) or index.is_size


def atoms_of(index: Index) -> Iterator[Atom]:
    """Every atom, those inside operations too."""
    for atoms in terms_of(index):
        for atom in atoms:
            yield atom
            if isinstance(atom, Operation):
                yield from atoms_of(atom.left)
                yield from atoms_of(atom.right)


def _normalize(terms: Terms) -> Index:
    terms = {atoms: k for atoms, k in terms.items() if k}
    if not terms:
        return 0
    if len(terms) == 1:
        [(atoms, k)] = terms.items()
        if not atoms:
            return k
        if k == 1 and len(atoms) == 1:
            return atoms[0]
    return Polynomial(terms)


def total(indices: Iterable[Index]) -> Index:
    result: dict[Monomial, int] = {}
    for index in indices:
        for atoms, k in terms_of(index).items():
            result[atoms] = result.get(atoms, 0) + k
    return _normalize(result)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def dot(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return total(index * stride for index, stride in zip(indices, strides, strict=True))


def ceil_divide(numerator: Index, divisor: Index) -> Index:
    return (numerator + divisor - 1) // divisor


def minimum(left: Index, right: Index) -> Index:
    return left if at_most(left, right) else right if at_most(right, left) else Operation("min", left, right)


def maximum(left: Index, right: Index) -> Index:
    return right if at_most(left, right) else left if at_most(right, left) else Operation("max", left, right)


OPERATIONS: Mapping[str, Callable[[Index, Index], Index]] = {"//": lambda x, d: x // d, "min": minimum, "max": maximum}


def rebuild(index: Index, leaf: Callable[[Atom], Index]) -> Index:
    """Replaces each symbol, axis and lookup, and simplifies again."""
    if isinstance(index, int):
        return index
    if isinstance(index, Operation):
        left, right = rebuild(index.left, leaf), rebuild(index.right, leaf)
        return index if left == index.left and right == index.right else OPERATIONS[index.kind](left, right)
    if isinstance(index, Atom):
        return leaf(index)
    return total(product(rebuild(atom, leaf) for atom in atoms) * k for atoms, k in index.terms.items())


def substitute(index: Index, values: Mapping[Axis, Index]) -> Index:
    """Replaces axes, but not inside lookups: for reasoning about an offset, not for computing it."""
    return rebuild(index, lambda atom: values.get(atom, atom) if isinstance(atom, Axis) else atom)


def hint(index: Index) -> int:
    """A typical value, with every axis at its start."""
    result = rebuild(index, lambda atom: atom.hint if isinstance(atom, Symbol) else 0)
    assert isinstance(result, int)
    return result


def stride_of(index: Index, axis: Axis) -> Index | None:
    """What one step of the axis adds, or None if that varies."""
    stride: dict[Monomial, int] = {}
    for atoms, k in terms_of(index).items():
        varying = [atom for atom in atoms if axis in atom.axes]
        if varying == [axis]:
            stride[tuple(atom for atom in atoms if atom is not axis)] = k
        elif varying:
            return None
    return _normalize(stride)


def divide_exactly(numerator: Index, divisor: Index) -> Index | None:
    """The quotient, if the polynomials divide with no remainder."""
    if isinstance(numerator, int) and isinstance(divisor, int):
        return numerator // divisor if divisor and numerator % divisor == 0 else None

    def leading(index: Index) -> tuple[Monomial, int]:
        return max(terms_of(index).items(), key=lambda term: (len(term[0]), [hash(atom) for atom in term[0]]))

    lead, scale = leading(divisor)
    quotient: Index = 0
    while numerator != 0:
        atoms, k = leading(numerator)
        left = list(atoms)
        for atom in lead:
            if atom not in left:
                return None
            left.remove(atom)
        if scale == 0 or k % scale:
            return None
        step = _normalize({tuple(left): k // scale})
        quotient, numerator = quotient + step, numerator - step * divisor
    return quotient


def _by_variables(index: Index) -> list[tuple[Index, Index]]:
    """The index as a sum of (what varies within a kernel) * (a size)."""
    sizes: dict[Monomial, dict[Monomial, int]] = {}
    for atoms, k in terms_of(index).items():
        varying = tuple(atom for atom in atoms if not atom.is_size)
        sizes.setdefault(varying, {})[tuple(atom for atom in atoms if atom.is_size)] = k
    return [(_normalize({varying: 1}), _normalize(size)) for varying, size in sizes.items()]


def _split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """(q, r) such that index == q * divisor + r."""
    multiples = []
    for varying, size in _by_variables(index):
        if (factor := divide_exactly(size, divisor)) is not None:
            multiples.append(varying * factor)
        elif varying == 1 and isinstance(divisor, int):
            multiples += [
                _normalize({atoms: k // divisor})
                for atoms, k in terms_of(size).items()
                if not atoms or k % divisor == 0
            ]
    quotient = total(multiples)
    return quotient, index - quotient * divisor


@lru_cache(_QUOTIENTS_KEPT)  # Fusion asks the same of each pair of nests.
def _floor_divide(numerator: Index, divisor: Index) -> Index:
    if divisor == 1:
        return numerator
    whole, rest = _split_multiples(numerator, divisor)
    if is_within(rest, divisor):
        return whole
    if is_size(rest) and (count := divide_exactly(rest + 1, divisor)) is not None:  # The bound of an unflattened axis.
        return whole + count - 1
    if isinstance(rest, Operation) and rest.kind == "//":
        return whole + rest.left // (rest.right * divisor)
    for _, size in _by_variables(rest):
        # (g * x + y) // (g * d) is x // d, since a y below g never carries.
        common = math.gcd(size, divisor) if isinstance(size, int) and isinstance(divisor, int) else size
        smaller = divide_exactly(divisor, common)
        if common != 1 and smaller is not None and at_most(1, common):
            coarse, fine = _split_multiples(rest, common)
            if is_within(fine, common):
                return whole + coarse // smaller
    return whole + Operation("//", rest, divisor)


def bound(index: Index, upper: bool) -> Index | None:
    """A size that the index never exceeds (or never falls below), whatever its axes and lookups are."""
    if is_size(index):
        return index
    parts = []
    for varying, size in _by_variables(index):
        positive = _is_nonnegative(size)
        if varying == 1:
            parts.append(size)
            continue
        if not (positive or _is_nonnegative(-size)):
            return None
        [atoms] = terms_of(varying)
        if len(atoms) > 1 and not all(at_most(0, atom) for atom in atoms):
            return None
        for atom in atoms:
            if (limit := _bound_atom(atom, upper == positive)) is None:
                return None
            size = size * limit
        parts.append(size)
    return total(parts)


def _bound_atom(atom: Atom, upper: bool) -> Index | None:
    if isinstance(atom, Axis | Lookup):
        return bound(atom.extent - 1, upper=True) if upper else 0
    assert isinstance(atom, Operation)
    left, right = bound(atom.left, upper), bound(atom.right, upper)
    if left is not None and right is not None:
        if atom.kind != "//" and upper == (atom.kind == "min") and is_size(atom.right):
            return right if not at_most(left, right) else left  # The stated limit cancels where a nested min would not.
        return OPERATIONS[atom.kind](left, right)
    one_side_suffices = atom.kind == ("min" if upper else "max")
    return (right if left is None else left) if one_side_suffices else None


def _is_nonnegative(size: Index) -> bool:
    """Writes each atom as its least value plus something not negative, and looks at the signs."""
    if isinstance(size, int):
        return size >= 0
    shifted = []
    for atoms, k in size.terms.items():
        term: Index = k
        for atom in atoms:
            if (least := _least(atom)) is None:
                return False
            term = term * (atom + least)
        shifted.append(term)
    return all(k >= 0 for k in terms_of(total(shifted)).values())


def _least(atom: Atom) -> int | None:
    if isinstance(atom, Symbol):
        return atom.minimum
    assert isinstance(atom, Operation)
    for least in (1, 0):
        if atom.kind == "//":
            holds = _is_nonnegative(atom.left - atom.right * least)
        else:
            sides = (_is_nonnegative(side - least) for side in (atom.left, atom.right))
            holds = all(sides) if atom.kind == "min" else any(sides)
        if holds:
            return least
    return None


def at_most(left: Index, right: Index) -> bool:
    """True only if left <= right always."""
    slack = bound(right - left, upper=False)
    return slack is not None and _is_nonnegative(slack)


def is_within(index: Index, extent: Index) -> bool:
    """True only if 0 <= index < extent always."""
    return at_most(index + 1, extent) and at_most(0, index)


def render(index: Index, atom_text: Callable[[Atom], str] | None = None) -> str:
    """Text in a canonical order. By default it is Python, which a launch plan evaluates."""
    text = atom_text or _python_text
    parts = []
    for atoms, k in terms_of(index).items():
        factors = sorted(text(atom) for atom in atoms)
        if abs(k) != 1 or not atoms:
            factors.insert(0, str(abs(k)))
        parts.append((not atoms, k < 0, -abs(k), " * ".join(factors)))
    joined = "".join((" - " if negative else " + ") + term for _, negative, _, term in sorted(parts))
    return joined[3:] if joined.startswith(" + ") else "-" + joined[3:]


def size_text(size: Index) -> SizeText:
    return size if isinstance(size, int) else render(size)


def _python_text(atom: Atom) -> str:
    match atom:
        case Symbol():
            return atom.name
        case Operation(kind="//"):
            return f"(({render(atom.left)}) // ({render(atom.right)}))"
        case Operation():
            return f"{atom.kind}({render(atom.left)}, {render(atom.right)})"
        case Axis() | Lookup():
            return f"{type(atom).__name__.lower()}<{render(atom.extent)}>"
    raise TypeError(atom)
