"""Phrases that reports and the check's errors share."""

import os
import re
from collections import Counter
from collections.abc import Sequence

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


def operators_of(kernel: Kernel) -> list[str]:
    return list({origin.node: origin.operator for origin in kernel.origins}.values())


def type_of(buffer: Buffer) -> str:
    return f"{name_of(buffer.dtype)}[{', '.join(map(render, buffer.shape))}]"
