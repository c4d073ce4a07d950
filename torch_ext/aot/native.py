"""A program's machine code: as it was built, and as source that builds on another CPU.

The file has its own copy of the headers and routines, so a later release of torchkiln can still rebuild it.
"""

import ctypes
import json
import logging
import platform
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..runtime.native import NativeCode, link
from ..runtime.plan import LaunchPlan
from ..runtime.serialization import from_json
from ..storage import Contents
from ..toolchain import ISAS, current_isa, current_toolchain, missing_compiler_message, supported_isas

logger = logging.getLogger("torchkiln.build")
WIDTHS = sorted({isa.vector_bytes for isa in ISAS.values()})
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def plan_part(vector_bytes: int) -> str:
    return f"plans/{vector_bytes}"


def system() -> str:
    return f"{platform.system()} {platform.machine()}"


def load_native(contents: Contents) -> tuple[LaunchPlan, NativeCode | None]:
    """The stored code if it is the best for this CPU, or runs here and there is no compiler. Else a rebuild."""
    built, best = contents.manifest["native"], current_isa()
    allowed = supported_isas()[supported_isas().index(best) :]
    runs = built["system"] == system() and ISAS[built["isa"]] in allowed
    why = f"it was built for {built['isa']} on {built['system']}, and this is {best.name} on {system()}"
    if not built["symbols"]:
        return _plan(contents, best.vector_bytes), None
    if runs and (built["isa"] == best.name or current_toolchain() is None):
        try:
            return _plan(contents, ISAS[built["isa"]].vector_bytes), _load_built(contents)
        except OSError as error:  # Such as an older C library.
            why = f"its code does not load here ({error})"
    if (toolchain := current_toolchain()) is None:
        raise RuntimeError(f"{contents.path} has to be rebuilt: {why}. {missing_compiler_message()}")
    from ..cpp.libraries import Library, build_all, libraries_for

    logger.info("Rebuilding %s: %s", contents.path, why)
    plan, sources = _plan(contents, best.vector_bytes), json.loads(contents.part("sources"))
    libraries = libraries_for(plan.kernels, plan.routines, lambda name: sources[f"{name}.cpp"])
    return plan, build_all(
        toolchain, [Library(_inlined(each.source, dict(sources)), each.symbols) for each in libraries]
    )


def _plan(contents: Contents, vector_bytes: int) -> LaunchPlan:
    if '"kiln.' in (text := contents.part(plan_part(vector_bytes)).decode()):
        from ..weights import define_operators

        define_operators()
    return from_json(text)


def _load_built(contents: Contents) -> NativeCode:
    loaded: list[tuple[ctypes.CDLL, Mapping[str, str]]] = []
    with tempfile.TemporaryDirectory(prefix="kiln-load-", ignore_cleanup_errors=True) as folder:
        for number, symbols in enumerate(contents.manifest["native"]["symbols"]):
            (path := Path(folder, f"{number}.so")).write_bytes(contents.part(f"libraries/{number}"))
            loaded.append((ctypes.CDLL(str(path)), symbols))
    return link(loaded)


def _inlined(source: str, headers: dict[str, str]) -> str:
    """Each header stands where it is first included, and is taken out of `headers`."""
    return _INCLUDE.sub(lambda line: _inlined(headers.pop(line[1], ""), headers), source.replace("#pragma once", ""))
