"""From source text to a loaded library, through the cache."""

import ctypes
import functools
import logging
import os
import tempfile
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from .cache import Cache, current_cache
from .compiler import Compiler, find_compiler, split_setting
from .errors import BuildError
from .flags import (
    COMMON_FLAGS,
    INCLUDE_FOLDERS,
    SERIAL_FLAGS,
    SHARES_OPENMP,
    digest,
    openmp_flags,
    recipe_digest,
    system_flags,
)
from .isa import Isa, current_isa
from .pool import POOL

logger = logging.getLogger("torchkiln.build")

_OPENMP_PROBE = """
#include <omp.h>
extern "C" __attribute__((visibility("default"))) void probe(int* ranks) {
#pragma omp parallel num_threads(2)
  ranks[omp_get_thread_num()] = 1;
}
"""


@dataclass(frozen=True)
class Toolchain:
    compiler: Compiler
    isa: Isa
    cache: Cache = field(default_factory=current_cache)
    extra_flags: tuple[str, ...] = field(default_factory=lambda: split_setting("KILN_CXXFLAGS"))

    @property
    def flags(self) -> tuple[str, ...]:
        return (*COMMON_FLAGS, *self.isa.flags, *(f"-I{folder}" for folder in INCLUDE_FOLDERS), *self.extra_flags)

    def key(self, source: str, *, openmp: bool = False) -> str:
        """Covers all that decides the library's code, but not where this package is installed."""
        flags = (*COMMON_FLAGS, *self.isa.flags, *self.extra_flags)
        return digest([recipe_digest(), self.compiler.identity, self.isa.name, *flags, f"{openmp=}", source])

    def build(self, source: str, *, openmp: bool = False, is_guess: bool = False) -> Future[ctypes.CDLL]:
        """Starts building `source`, or loading it from the cache. A failure is a BuildError in the future.

        With `openmp`, the source may use <omp.h>, `#pragma omp parallel num_threads(n)` and `#pragma omp barrier`.
        It runs on torch's threads, or as a team of one and without `_OPENMP` if those are not to be had.
        """
        key = self.key(source, openmp=openmp)
        return POOL.submit((self.cache.folder, key), lambda: self._obtain(key, source, openmp), is_guess)

    def binary(self, source: str, *, openmp: bool = False) -> bytes:
        """The library's file. It is built here and now if the cache does not have it."""
        if cached := self.cache.find(self.key(source, openmp=openmp)):
            return cached.read_bytes()
        with tempfile.TemporaryDirectory(prefix="kiln-build-") as scratch:
            built = Path(scratch, "library.so")
            self._compile_parallel(source, built) if openmp else self._compile(source, built, ())
            return built.read_bytes()

    def _obtain(self, key: str, source: str, openmp: bool) -> ctypes.CDLL:
        if library := self._load_cached(key):
            return library
        with self.cache.building(key):
            return self._load_cached(key) or self._build_new(key, source, openmp)

    def _load_cached(self, key: str) -> ctypes.CDLL | None:
        path = self.cache.find(key)
        try:
            return ctypes.CDLL(str(path)) if path else None
        except OSError:  # Evicted just now, or built against another system's libraries: building again settles it.
            return None

    def _build_new(self, key: str, source: str, openmp: bool) -> ctypes.CDLL:
        started = time.perf_counter()
        # Windows cannot delete a library that is loaded.
        with tempfile.TemporaryDirectory(prefix="kiln-build-", ignore_cleanup_errors=True) as scratch:
            built = Path(scratch, f"{key}.so")
            try:
                if openmp:
                    self._compile_parallel(source, built)
                else:
                    self._compile(source, built, ())
                logger.info("Built %s for %s in %.2f s", key, self.isa.name, time.perf_counter() - started)
                return self._store_and_load(key, built)
            except BuildError as error:
                kept = self._keep_source(key, source)
                raise BuildError(error.output.replace(str(built.with_suffix(".cpp")), str(kept)), kept) from None

    def _compile(self, source: str, library: Path, flags: tuple[str, ...]) -> None:
        path = library.with_suffix(".cpp")
        path.write_text(source, encoding="utf-8")
        arguments = [str(path), "-o", str(library), *self.flags, *flags, *system_flags(lambda: self.compiler.is_clang)]
        try:
            self.compiler.run(arguments)
        except BuildError as error:
            if "Assembler messages" not in error.output:
                raise
            self.compiler.run([*arguments, "-DKILN_OLD_ASSEMBLER"])

    def _compile_parallel(self, source: str, library: Path) -> None:
        if not SHARES_OPENMP:
            return self._compile(source, library, SERIAL_FLAGS)
        flags = openmp_flags(clang=self.compiler.is_clang)
        try:
            self._compile(source, library, flags)
        except BuildError:
            # Only a compiler that lacks OpenMP is a reason to go without; a fault in the source must show.
            if self._compiles(_OPENMP_PROBE, library.with_name("probe.so"), flags):
                raise
            self._compile(source, library, SERIAL_FLAGS)

    def _compiles(self, source: str, library: Path, flags: tuple[str, ...]) -> bool:
        try:
            self._compile(source, library, flags)
        except BuildError:
            return False
        return True

    def _store_and_load(self, key: str, built: Path) -> ctypes.CDLL:
        if not built.exists():
            raise BuildError(f"{self.compiler} reported success but wrote no library")
        stored = self.cache.store(key, built.read_bytes())
        if stored is None:
            return _load(built)
        try:
            return ctypes.CDLL(str(stored))  # From a lasting file, where profilers and debuggers find the symbols.
        except OSError as error:
            library = _load(built)
            if stored.exists():  # The same bytes load from elsewhere, so the folder is mounted noexec.
                self.cache.warn_unusable(error)
            return library

    def _keep_source(self, key: str, source: str) -> Path:
        if kept := self.cache.keep_source(key, source):
            return kept
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="kiln-", suffix=".cpp", delete=False) as file:
            file.write(source)
        return Path(file.name)


def current_toolchain() -> Toolchain | None:
    """The toolchain that the environment describes now, or None if there is no compiler."""
    isa, cache = current_isa(), current_cache()
    compiler = _compiler_for(os.environ.get("CXX"), os.environ.get("PATH"))
    return Toolchain(compiler, isa, cache) if compiler else None


@functools.cache
def _compiler_for(cxx: str | None, path: str | None) -> Compiler | None:
    """The arguments are what the search depends on."""
    return find_compiler()


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"The library was built but does not load: {error}") from error
