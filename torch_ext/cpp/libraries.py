"""Builds a plan's kernels, the routines that they call and the runner, all at once on the cores there are."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

from ..toolchain import Toolchain, usable_cores
from .emit import translation_unit

RUNNER = "runner"
_UNIT_CHARACTERS = 4000  # Less source than this is not worth another compiler process.


@dataclass(frozen=True)
class NativeCode:
    run: Callable[[bytes, bytes, int], int]
    addresses: Mapping[str, int]  # Of kernels and routines, by name.


@functools.cache
def _routine_source(name: str) -> str:
    return (resources.files(__package__) / "routines" / f"{name}.cpp").read_text(encoding="utf-8")


def start_routine(toolchain: Toolchain, name: str) -> Future[ctypes.CDLL]:
    return toolchain.build(_routine_source(name), openmp=name == RUNNER)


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


def build(toolchain: Toolchain, kernels: Mapping[str, str], routines: Iterable[str]) -> NativeCode:
    return build_all(toolchain, libraries_for(kernels, routines))


def build_all(toolchain: Toolchain, libraries: Sequence[Library]) -> NativeCode:
    builds = [toolchain.build(library.source, openmp=library.needs_openmp) for library in libraries]
    return link((each.result(), library.symbols) for each, library in zip(builds, libraries))


def link(loaded: Iterable[tuple[ctypes.CDLL, Mapping[str, str]]]) -> NativeCode:
    addresses = {name: _address(library, symbol) for library, symbols in loaded for name, symbol in symbols.items()}
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)
    return NativeCode(prototype(addresses.pop(RUNNER)), addresses)


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def _units(kernels: Mapping[str, str]) -> list[list[str]]:
    """Deals the kernels out, longest first, into translation units of about equal length."""
    count = min(usable_cores(), len(kernels), 1 + sum(map(len, kernels.values())) // _UNIT_CHARACTERS)
    units: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(kernels, key=lambda name: (-len(kernels[name]), name)):
        min(units, key=lambda unit: sum(len(kernels[each]) for each in unit)).append(name)
    return units
