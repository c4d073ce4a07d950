"""Builds a plan's kernels, the routines that they call and the runner, all at once on the cores there are."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from importlib import resources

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


def build(toolchain: Toolchain, kernels: Mapping[str, str], routines: Iterable[str]) -> NativeCode:
    symbols = {name: (start_routine(toolchain, name), f"kiln_{name}") for name in routines}
    runner = start_routine(toolchain, RUNNER)
    for unit in _units(kernels):
        library = toolchain.build(translation_unit(kernels[name] for name in unit))
        symbols.update({name: (library, name) for name in unit})
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)
    addresses = {name: _address(library.result(), symbol) for name, (library, symbol) in symbols.items()}
    return NativeCode(prototype(_address(runner.result(), "kiln_run")), addresses)


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.cast(library[symbol], ctypes.c_void_p).value or 0


def _units(kernels: Mapping[str, str]) -> list[list[str]]:
    """Deals the kernels out, longest first, into translation units of about equal length."""
    count = min(usable_cores(), len(kernels), 1 + sum(map(len, kernels.values())) // _UNIT_CHARACTERS)
    units: list[list[str]] = [[] for _ in range(count)]
    for name in sorted(kernels, key=lambda name: (-len(kernels[name]), name)):
        min(units, key=lambda unit: sum(len(kernels[each]) for each in unit)).append(name)
    return units
