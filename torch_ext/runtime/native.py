"""Finds a plan's kernels, its routines and the runner in loaded libraries."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ..targets import dot_products
from .builtin import address_of, builtin

RUNNER = "runner"


@dataclass(frozen=True)
class NativeCode:
    run: Callable[[bytes, bytes, int], int]
    addresses: Mapping[str, int]  # Of kernels and routines, by name.


def link(loaded: Iterable[tuple[ctypes.CDLL, Mapping[str, str]]]) -> NativeCode:
    """Each library comes with its symbols, by the names that the plan uses."""
    addresses: dict[str, int] = {}
    for library, symbols in loaded:
        if hasattr(library, "kiln_use_dot_products"):  # It has several microkernels, so that one build suits many CPUs.
            library.kiln_use_dot_products(int(dot_products()))
        addresses |= {name: address_of(library, symbol) for name, symbol in symbols.items()}
        if RUNNER in symbols:
            run = _runner_in(library, addresses.pop(RUNNER))
    return NativeCode(run, addresses)


def _runner_in(library: ctypes.CDLL, address: int) -> Callable[[bytes, bytes, int], int]:
    if hasattr(library, "kiln_run_builtin"):
        return builtin(library, "kiln_run_builtin")
    # An exported program has its own runner, which may offer only the plain function.
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)(address)
