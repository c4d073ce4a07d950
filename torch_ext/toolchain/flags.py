"""How kernels are compiled."""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_CPP = _HERE.parent / "cpp"
INCLUDE_FOLDERS = (
    _CPP / "include",
    *(_CPP / "routines" / each for each in ("", "gemm", "conv", "attention", "sparse", "threads")),
)
_OPENMP_FOLDER = _HERE / "include"

COMMON_FLAGS = (
    "-O2",
    "-std=c++17",
    "-fPIC",
    "-shared",
    "-pipe",
    "-fwrapv",  # Integers wrap, as torch's do.
    "-fno-strict-aliasing",  # One arena holds values of every type.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=off",  # A fused multiply-add rounds differently, so only code that asks for one gets it.
    "-fno-exceptions",
    "-fno-rtti",
    "-fvisibility=hidden",
    "-Wno-psabi",
)

# Elsewhere torch has a runtime that the usual compiler does not call, and kernels get threads of their own.
SHARES_OPENMP = sys.platform == "linux"

# Our omp.h then describes a team of one.
SERIAL_FLAGS = (f"-I{_OPENMP_FOLDER}",)


def system_flags(is_clang: Callable[[], bool]) -> tuple[str, ...]:
    """Python finds no DLL of MinGW's. Its GCC does not align the stack for the vectors that it spills (bug 54412)."""
    return ("-static", *["-Wa,-muse-unaligned-vector-move"] * (not is_clang())) if sys.platform == "win32" else ()


def openmp_flags(*, clang: bool) -> tuple[str, ...]:
    """Flags that run parallel regions on the OpenMP runtime that torch has loaded on Linux."""
    if not clang:
        return ("-fopenmp",)
    # A plain -fopenmp would link LLVM's runtime beside torch's: two thread pools, and omp_get_thread_num()
    # answered by the one that did not start the region.
    pragmas_only = ("-Xclang", "-fopenmp", f"-I{_OPENMP_FOLDER}")
    return (*pragmas_only, "-include", str(_OPENMP_FOLDER / "gomp_bridge.h"), "-l:libgomp.so.1")


@functools.cache
def source_files() -> dict[str, Path]:
    """The headers and routines, by their names. Those are unique, so that an include names no folder."""
    paths = (path for folder in INCLUDE_FOLDERS for path in sorted(folder.iterdir()))
    return {path.name: path for path in paths if path.suffix in (".h", ".cpp")}


@functools.cache
def recipe_digest() -> str:
    """Covers all that a build reads from this package: the headers, the routines and the flags in this file."""
    sources = [*source_files().values(), *sorted(_OPENMP_FOLDER.glob("*.h"))]
    flags = " ".join((*openmp_flags(clang=False), *openmp_flags(clang=True), *SERIAL_FLAGS))
    return digest([flags.replace(str(_HERE), ""), digest_files(sources)])


@functools.cache
def package_digest() -> str:
    """Covers the whole compiler, so that it also changes between two releases."""
    return digest([recipe_digest(), digest_files(sorted(_HERE.parent.rglob("*.py")))])


def digest_files(paths: Iterable[Path]) -> str:
    return digest(part for path in paths for part in (path.name, path.read_text(encoding="utf-8")))


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:32]
