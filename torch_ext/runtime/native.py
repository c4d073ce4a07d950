"""Finds a plan's kernels, its routines and the runner in loaded libraries."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ..system import at_fork, core_quota, is_forked, usable_cores
from ..targets import extensions
from .builtin import address_of, builtin

RUNNER = "runner"
_SOFT_PAUSE = 1


@dataclass(frozen=True)
class NativeCode:
    run: Callable[[bytes, bytes, int], int]
    addresses: Mapping[str, int]  # Of kernels and routines, by name.


def link(loaded: Iterable[tuple[ctypes.CDLL, Mapping[str, str]]]) -> NativeCode:
    """Each library comes with its symbols, by the names that the plan uses."""
    addresses: dict[str, int] = {}
    for library, symbols in loaded:
        if hasattr(library, "kiln_use_dot_products"):  # It has several microkernels, so that one build suits many CPUs.
            library.kiln_use_dot_products(int(extensions()))
        addresses |= {name: address_of(library, symbol) for name, symbol in symbols.items()}
        if RUNNER in symbols:
            _prepare_threads(library)
            run = _runner_in(library, addresses.pop(RUNNER))
    return NativeCode(run, addresses)


@functools.cache
def _prepare_threads(runner: ctypes.CDLL) -> None:
    """An exported program has its own runner, which may know of neither quotas nor other calls."""
    if hasattr(runner, "kiln_describe_process"):
        at_fork(after_in_child=runner.kiln_forget_threads)
        runner.kiln_describe_process(usable_cores(), core_quota() or 0, is_forked())
    # GNU OpenMP would wait for ever for threads that a child does not have. Those that end here come back on demand.
    if hasattr(runner, "omp_pause_resource_all"):
        at_fork(before=functools.partial(runner.omp_pause_resource_all, _SOFT_PAUSE))


def _runner_in(library: ctypes.CDLL, address: int) -> Callable[[bytes, bytes, int], int]:
    if hasattr(library, "kiln_run_builtin"):
        return builtin(library, "kiln_run_builtin")
    # That of an exported program may offer only the plain function.
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int)(address)
