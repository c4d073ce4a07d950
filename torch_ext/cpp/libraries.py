"""Builds a plan's kernels, the routines that they call and the runner, all at once on the cores there are."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..runtime.native import RUNNER, NativeCode, link
from ..system import usable_cores
from ..toolchain import Toolchain
from ..toolchain.flags import source_files

SPECIAL_NAMESPACE = "special::"
_UNIT_CHARACTERS = 4000  # Less source than this is not worth another compiler process.


@functools.cache
def _routine_source(name: str) -> str:
    return source_files()[f"{name}.cpp"].read_text(encoding="utf-8")


def start_routine(toolchain: Toolchain, name: str, is_guess: bool = False) -> Future[ctypes.CDLL]:
    return toolchain.build(_routine_source(name), openmp=name == RUNNER, is_guess=is_guess)


def is_cached(toolchain: Toolchain, name: str) -> bool:
    return toolchain.cache.find(toolchain.key(_routine_source(name), openmp=name == RUNNER)) is not None


class Library(NamedTuple):
    source: str
    symbols: dict[str, str]  # By the name of each kernel or routine.

    @property
    def needs_openmp(self) -> bool:
        return RUNNER in self.symbols


def libraries_for(
    kernels: Mapping[str, str], routines: Iterable[str], source_of: Callable[[str], str] = _routine_source
) -> list[Library]:
    found = [Library(source_of(name), {name: f"kiln_{name}"}) for name in routines]
    found.append(Library(source_of(RUNNER), {RUNNER: "kiln_run"}))
    for unit in _units(kernels):
        found.append(Library(translation_unit(kernels[name] for name in unit), dict(zip(unit, unit))))
    return found


def translation_unit(kernels: Iterable[str]) -> str:
    body = "\n\n".join(kernels)
    rare = '#include "special.h"\n' if SPECIAL_NAMESPACE in body else ""
    return f'#include "kernel.h"\n{rare}\nnamespace kiln {{\n\n{body}\n\n}}  // namespace kiln\n'


def build(toolchain: Toolchain, kernels: Mapping[str, str], routines: Iterable[str]) -> NativeCode:
    return build_all(toolchain, libraries_for(kernels, routines))


def build_all(toolchain: Toolchain, libraries: Sequence[Library]) -> NativeCode:
    builds = [toolchain.build(library.source, openmp=library.needs_openmp) for library in libraries]
    return link((each.result(), library.symbols) for each, library in zip(builds, libraries))


def _units(kernels: Mapping[str, str]) -> list[list[str]]:
    """Deals the kernels out, longest first, into translation units of about equal length."""
    count = min(usable_cores(), len(kernels), 1 + sum(map(len, kernels.values())) // _UNIT_CHARACTERS)
    units: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(kernels, key=lambda name: (-len(kernels[name]), name)):
        min(units, key=lambda unit: sum(len(kernels[each]) for each in unit)).append(name)
    return units
