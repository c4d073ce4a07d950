"""Phrases that reports and the check's errors share."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from operator import getitem

from ..compiler import Compilation
from ..ir.dtypes import name_of
from ..ir.index import render
from ..ir.tensor import Buffer
from ..loops.ir import Kernel

_INSTALLED = re.compile(r"^.*?[/\\](?:site|dist)-packages[/\\](?=.*?:\d+(?::|$))")


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def short_operator(operator: str) -> str:
    return operator.split(".")[1] if operator.startswith("aten.") else operator


def short_operators(operators: Sequence[str]) -> str:
    counts = Counter(map(short_operator, operators))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts.items())


def short_line(line: str) -> str:
    """A "file:line: code" with the file named from its package, or from the working directory."""
    return _INSTALLED.sub("", line).removeprefix(os.path.join(os.getcwd(), ""))


def operators_of(compilation: Compilation) -> dict[Kernel, list[str]]:
    """An operator with several results counts once, and a contraction not for kernels that merely read it."""
    nodes = compilation.module.graph.nodes
    whole = {node.name: node.args[0].name for node in nodes if node.target is getitem}
    kernels = [step for step in compilation.steps if isinstance(step, Kernel)]
    steps = compilation.program.steps
    contractions = {step.contraction: step.origin for step in steps if isinstance(step, Buffer) and step.contraction}
    contracted = set(contractions.values())
    result = {}
    for kernel in kernels:
        own = [
            contractions.get(each.routine.contraction) for each in (kernel, kernel.prologue) if each and each.routine
        ]
        origins = [each for each in kernel.origins if each in own or each not in contracted] or kernel.origins
        result[kernel] = list({whole.get(each.node, each.node): each.operator for each in origins}.values())
    return result


def type_of(buffer: Buffer) -> str:
    return f"{name_of(buffer.dtype)}[{', '.join(map(render, buffer.shape))}]"
