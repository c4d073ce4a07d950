"""Turns C++ text into loaded libraries. Knows nothing of graphs, and starts without importing torch."""

from .cache import Cache, CacheUsage, current_cache
from .compiler import MISSING_COMPILER_ADVICE, Compiler, find_compiler, missing_compiler_message
from .errors import BuildError, SettingError
from .isa import ISAS, Isa, current_isa, supported_isas
from .toolchain import Toolchain, current_toolchain

__all__ = [
    "ISAS",
    "MISSING_COMPILER_ADVICE",
    "BuildError",
    "Cache",
    "CacheUsage",
    "Compiler",
    "Isa",
    "SettingError",
    "Toolchain",
    "current_cache",
    "current_isa",
    "current_toolchain",
    "find_compiler",
    "missing_compiler_message",
    "supported_isas",
]
