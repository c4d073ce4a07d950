"""Kernels as text."""

from collections.abc import Iterator, Sequence

from ..ir.dtypes import name_of
from ..ir.index import Atom, Axis, Index, Lookup, Operation, Symbol, render
from ..ir.scalar import Apply, Constant, Literal, Load, Scalar
from ..ir.tensor import Buffer
from .ir import Kernel, Let, Loop, Statement, Store, Update


def format_kernel(kernel: Kernel) -> str:
    return "\n".join(_Printer().lines([*(kernel.prologue.body if kernel.prologue else ()), *kernel.body], ""))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}

    def name(self, thing: Scalar | Axis | Buffer) -> str:
        if isinstance(thing, Constant):
            return repr(thing.value)
        prefix = "i" if isinstance(thing, Axis) else "b" if isinstance(thing, Buffer) else "v"
        return self.names.setdefault(thing, f"{prefix}{sum(name[0] == prefix for name in self.names.values())}")

    def index(self, index: Index) -> str:
        return render(index, self.atom)

    def atom(self, atom: Atom) -> str:
        match atom:
            case Symbol():
                return atom.name
            case Lookup():
                return self.name(atom.value)
            case Operation(kind="//"):
                return f"(({self.index(atom.left)}) // {self.index(atom.right)})"
            case Operation():
                return f"{atom.kind}({self.index(atom.left)}, {self.index(atom.right)})"
        assert isinstance(atom, Axis)
        return self.name(atom)

    def expression(self, value: Scalar) -> str:
        if isinstance(value, Load):
            mask = "" if value.mask is None else f" if {self.name(value.mask)}"
            return f"{self.name(value.buffer)}[{self.index(value.offset)}]{mask}"
        if isinstance(value, Literal):
            return f"argument({value.value})"
        function = value.operator if isinstance(value, Apply) else type(value).__name__.lower()
        return f"{function}({', '.join([*map(self.name, value.operands), *map(self.index, value.indices)])})"

    def lines(self, body: Sequence[Statement], indent: str) -> Iterator[str]:
        for statement in body:
            match statement:
                case Let(value):
                    yield f"{indent}{self.name(value)}: {name_of(value.dtype)} = {self.expression(value)}"
                case Update(accumulator, value):
                    yield f"{indent}{self.name(accumulator)} {accumulator.combine}= {self.name(value)}"
                case Store(buffer, offset, value, combine):
                    yield f"{indent}{self.name(buffer)}[{self.index(offset)}] {combine}= {self.name(value)}"
                case Loop(axis):
                    notes = " in lanes" if statement.lanes else ""
                    if statement.accumulators:
                        notes += " starting " + ", ".join(map(self.name, statement.accumulators))
                    yield f"{indent}{statement.span.value} {self.name(axis)} < {self.index(axis.extent)}{notes}:"
                    yield from self.lines(statement.body, indent + "  ")
