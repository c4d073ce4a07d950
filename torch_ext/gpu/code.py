"""The text of one Triton function as it grows. A value is defined once in each scope, and dropped if unused."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ..ir.index import Symbol
from ..ir.scalar import Literal
from ..ir.tensor import Buffer
from .levels import Block

_NAME = re.compile(r"\b[a-z]\d+\b")
Parameter = Buffer | Symbol | Literal


class Term(NamedTuple):
    text: str
    blocks: frozenset[Block] = frozenset()  # Those that it varies along. With none it is a scalar.


@dataclass(eq=False)
class Line:
    text: str
    defines: str | None = None
    is_wanted: bool = True


def blocks_of(terms: Sequence[Term]) -> frozenset[Block]:
    return frozenset().union(*(term.blocks for term in terms))


def grouped(term: Term) -> str:
    return term.text if term.text.isalnum() else f"({term.text})"


class Parameters:
    """Named in the order of first use, so that equal kernels have equal text."""

    def __init__(self) -> None:
        self.names: dict[Parameter, str] = {}
        self._counts: Counter[str] = Counter()

    def name(self, parameter: Parameter) -> str:
        if parameter not in self.names:
            prefix = "p" if isinstance(parameter, Buffer) else "s" if isinstance(parameter, Symbol) else "f"
            self.names[parameter] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self.names[parameter]


class Code:
    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._scopes: list[dict[Hashable, Term]] = [{}]
        self._counts: Counter[str] = Counter()

    def fresh(self, prefix: str) -> str:
        self._counts[prefix] += 1
        return f"{prefix}{self._counts[prefix] - 1}"

    def add(self, text: str, defines: str | None = None) -> Line:
        self._lines.append(Line("    " * len(self._scopes) + text, defines))
        return self._lines[-1]

    def known(self, key: Hashable) -> Term | None:
        return next((scope[key] for scope in reversed(self._scopes) if key in scope), None)

    def note(self, key: Hashable, term: Term) -> Term:
        self._scopes[-1][key] = term
        return term

    def assign(self, text: str, blocks: frozenset[Block], prefix: str = "v") -> Term:
        name = self.fresh(prefix)
        self.add(f"{name} = {text}", name)
        return Term(name, blocks)

    def define(self, text: str, blocks: frozenset[Block], prefix: str = "v") -> Term:
        """For text that means the same wherever it stands."""
        return self.known(text) or self.note(text, self.assign(text, blocks, prefix))

    @contextmanager
    def loop(self, header: str) -> Iterator[None]:
        self.add(header)
        self._scopes.append({})
        first = len(self._lines)
        yield
        if all(line.defines for line in self._lines[first:]):
            self.add("pass")
        self._scopes.pop()

    def finish(self) -> tuple[list[str], set[str]]:
        """The lines that count, and the names that they use."""
        used: set[str] = set()
        kept = []
        for line in reversed(self._lines):
            if line.is_wanted and (line.defines is None or line.defines in used):
                kept.append(line.text)
                used.update(_NAME.findall(line.text))
        return kept[::-1] or ["    pass"], used
