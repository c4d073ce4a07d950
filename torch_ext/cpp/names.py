"""What things are called in one kernel's source, and the arguments that the kernel therefore takes.

Names follow the order of first use, so equal kernels, such as those of repeated layers, have equal text.
"""

from collections import Counter
from collections.abc import Mapping
from typing import TypeAlias

from ..ir.index import Atom, Axis, Index, Lookup, Operation, Symbol, at_most, render
from ..ir.scalar import Literal, Scalar
from ..ir.tensor import Buffer
from .syntax import pointer_type

Parameter: TypeAlias = Buffer | Symbol | Literal | str  # A string names a routine, whose address is passed.


class Names:
    def __init__(self) -> None:
        self.parameters: dict[Parameter, int] = {}
        self._names: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._needed: dict[Buffer | Literal | Symbol, None] = {}

    def of(self, thing: Scalar | Axis | Buffer | Symbol, prefix: str) -> str:
        if (thing, prefix) not in self._names:
            self._names[thing, prefix] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing, prefix]

    def argument(self, parameter: Parameter) -> str:
        return f"arguments[{self.parameters.setdefault(parameter, len(self.parameters))}]"

    def parameter(self, parameter: Buffer | Literal | Symbol) -> str:
        self._needed[parameter] = None
        return self.of(parameter, "s" if isinstance(parameter, Symbol) else "b")

    def declarations(self) -> list[str]:
        """For the function just written: unpacks the parameters that it used."""
        lines = []
        for parameter in self._needed:
            if isinstance(parameter, Buffer | Literal):
                pointer = pointer_type(parameter.dtype)
                lines.append(f"{pointer} const {self.of(parameter, 'b')} = ({pointer}){self.argument(parameter)};")
            else:
                lines.append(f"const int64_t {self.of(parameter, 's')} = {self.argument(parameter)};")
        self._needed = {}
        return lines

    def index(self, index: Index, overrides: Mapping[Axis | Scalar, str] | None = None) -> str:
        """`overrides` gives other text for an axis, or for a value that is looked up."""
        overrides = overrides or {}

        def atom_text(atom: Atom) -> str:
            match atom:
                case Axis():
                    return overrides.get(atom) or self.of(atom, "i")
                case Symbol():
                    return self.parameter(atom)
                case Lookup():
                    return overrides.get(atom.value) or self.of(atom.value, "v")
            assert isinstance(atom, Operation)
            function = {"min": "lesser", "max": "greater"}.get(atom.kind)
            function = function or ("quotient" if at_most(0, atom.left) else "floor_quotient")
            return f"{function}({render(atom.left, atom_text)}, {render(atom.right, atom_text)})"

        return render(index, atom_text)
