"""A random program as data: its inputs, its lines of Python and the names that it returns."""

import math
import re
from dataclasses import dataclass
from enum import Flag, auto

import torch
import torch.nn.functional as F

from ..tensors import INF, NAN

GLOBALS = {"torch": torch, "F": F, "inf": INF, "nan": NAN}
_NAME = re.compile(r"\bv\d+\b")


class Trait(Flag):
    """What decides how far rounding may move a statement's result."""

    NONE = 0
    JUMPS = auto()  # It is discontinuous or ill-conditioned, so its operands must be exact.
    KINKED = auto()  # Its gradient is.
    ROUNDS = auto()  # Two right implementations may differ even where the true result is a short number.
    MULTIPLIES = auto()
    SUMS = auto()
    PICKS_ZERO = auto()  # Eager's own vector and scalar code disagree on the sign of a zero.
    SEES_SIGN = auto()  # The sign of a zero operand changes more than the sign of a zero.
    WRITES = auto()  # To its first operand.


@dataclass(frozen=True)
class Statement:
    name: str
    expression: str
    traits: Trait = Trait.NONE

    @property
    def operands(self):
        return list(dict.fromkeys(_NAME.findall(self.expression)))


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int
    order: tuple[int, ...]  # Its dimensions in memory, from the outermost in.
    step: int = 1
    margin: int = 0  # Unused elements before each row.
    expanded: int | None = None
    extreme: bool = False  # It holds NaN and infinities, or its integer type's limits.

    def make(self, growth):
        """Small multiples of a half, which add and multiply exactly. Sizes above 1 are larger by `growth`."""
        shape = [size + growth * (size > 1) for size in self.shape]
        stored = [1 if dim == self.expanded else shape[dim] for dim in self.order]
        if stored:
            stored[-1] = stored[-1] * self.step + self.margin
        values = self._values(math.prod(stored)).view(stored).clone()
        if stored and (self.margin or self.step > 1):
            values = values[..., self.margin :: self.step]
        return values.permute([self.order.index(dim) for dim in range(len(shape))]).expand(shape).detach()

    def _values(self, count):
        generator = torch.Generator().manual_seed(self.seed)
        values = torch.randint(-6, 7, (count,), generator=generator)
        if self.dtype == torch.bool:
            return values > 0
        if self.dtype.is_floating_point:
            values, rare = values.to(self.dtype) / 2, [-0.0, -0.0, *[NAN, INF, -INF] * self.extreme]
        else:
            limits = torch.iinfo(self.dtype)
            values, rare = values.to(self.dtype), [limits.min, limits.max] * self.extreme
        for value in rare if count else ():
            values[torch.randint(count, (1 + count // 500,), generator=generator)] = value
        return values


@dataclass(frozen=True)
class Mode:
    dynamic: bool = False
    gradients: bool = False

    @property
    def growths(self):
        """One for each call."""
        return (0, 3, 18) if self.dynamic else (0,)


@dataclass(frozen=True)
class Program:
    seed: int
    mode: Mode
    inputs: tuple[Input, ...]
    aliases: tuple[Statement, ...]  # Further arguments, which the caller makes as views of the others.
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]

    @property
    def parameters(self):
        return [each.name for each in (*self.inputs, *self.aliases)]

    def arguments(self, growth):
        values = {each.name: each.make(growth) for each in self.inputs}
        for value in values.values():
            value.requires_grad_(self.mode.gradients and value.is_floating_point())
        for alias in self.aliases:
            values[alias.name] = eval(alias.expression, GLOBALS, values)
        return list(values.values())

    def __str__(self):
        lines = [f"# seed {self.seed}, {self.mode}"]
        for each in self.inputs:
            value = each.make(0)
            facts = f"{each.dtype} {each.shape}, strides {value.stride()}, offset {value.storage_offset()}"
            lines.append(f"# {each.name}: {facts}{', extreme values' * each.extreme}")
        lines += [f"# {alias.name} is {alias.expression}" for alias in self.aliases]
        return "\n".join([*lines, source_of([self])])


def source_of(programs):
    """One function that runs all the programs, since each graph has a fixed cost."""
    parameters, lines, results = [], [], []
    for number, program in enumerate(programs):
        own = rf"\g<0>_{number}" if number else r"\g<0>"
        parameters += [_NAME.sub(own, name) for name in program.parameters]
        lines += [_NAME.sub(own, f"{each.name} = {each.expression}") for each in program.statements]
        results.append(_NAME.sub(own, f"[{', '.join(program.outputs)}]"))
    return "\n    ".join([f"def run({', '.join(parameters)}):", *lines, f"return [{', '.join(results)}]"])


def function_of(programs):
    namespace = dict(GLOBALS)
    exec(source_of(programs), namespace)
    return namespace["run"]
