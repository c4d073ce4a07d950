"""Checks, by trying, whether this installation can build and run kernels."""

import contextlib
import ctypes
import enum
import itertools
import platform
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .system import usable_cores
from .targets import extensions, tile_refusal, triton_obstacle
from .toolchain import (
    MISSING_COMPILER_ADVICE,
    BuildError,
    Cache,
    SettingError,
    Toolchain,
    current_cache,
    current_isa,
    find_compiler,
    missing_compiler_message,
    supported_isas,
)
from .toolchain.flags import source_files

_CHOOSING = {"int8": "gemm_int8", "int4": "gemm_int4", "bfloat16": "gemm_bfloat16_pairs"}
_AGREES, _LACKS_INSTRUCTIONS, _DISAGREES = range(3)  # As in choice.h.

_VECTOR_TRIAL = """
#include "team.h"
typedef float Floats __attribute__((vector_size(64)));
KILN_EXPORT int square(int x) {
  volatile Floats lanes = Floats{} + float(x);
  return int((lanes * lanes)[15]);
}
"""

_TEAM_TRIAL = """
#include <omp.h>
#include "team.h"
KILN_EXPORT void gather(int* present) {
#pragma omp parallel num_threads(2)
  present[omp_get_thread_num()] = 1;
}
"""


class Verdict(enum.Enum):
    OK = "ok"
    WARNING = "warning"  # Kernels run, but slower than they could.
    FAILED = "failed"


class Finding(NamedTuple):
    topic: str
    verdict: Verdict
    detail: str
    advice: str = ""


def diagnose() -> Iterator[Finding]:
    yield Finding("Python", Verdict.OK, f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "torch": _check_torch,  # First, so that the trial below meets torch's OpenMP runtime.
        "backend": _check_backend,
        "ISA": _check_isa,
        "cache": _check_cache,
        "compiler": _check_compiler,
    }
    for topic, check in checks.items():
        try:
            yield from check()
        except SettingError as error:
            yield Finding(topic, Verdict.FAILED, str(error), "Correct or unset the variable.")


def _check_torch() -> Iterator[Finding]:
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Finding("torch", Verdict.FAILED, str(error), "Reinstall it: pip install --force-reinstall torch")
        return
    yield Finding("torch", Verdict.OK, torch.__version__)
    threads, cores = torch.get_num_threads(), usable_cores()
    detail = f"{threads} (usable cores: {cores})"
    if threads > cores:
        yield Finding(
            "threads",
            Verdict.WARNING,
            detail,
            f"Kernels use only the cores, but ATen's threads wait for each other. Set OMP_NUM_THREADS={cores}.",
        )
    else:
        yield Finding("threads", Verdict.OK, detail)
    yield from _check_gpus()


def _check_gpus() -> Iterator[Finding]:
    import torch

    if not torch.cuda.is_available():
        yield Finding(
            "GPU", Verdict.OK, "torch sees none" if torch.version.cuda else "this torch is built without CUDA"
        )
        return
    for index in range(torch.cuda.device_count()):
        device, name = torch.device("cuda", index), torch.cuda.get_device_name(index)
        if reason := triton_obstacle(device):
            yield Finding(f"GPU {index}", Verdict.WARNING, name, f"Its operators run in ATen: {reason}.")
            continue
        x = torch.arange(4.0, device=device)
        try:
            squares = torch.compile(lambda x: x * x, backend="kiln")(x).tolist()
        except RuntimeError as error:
            yield Finding(f"GPU {index}", Verdict.FAILED, name, str(error))
        else:
            yield Finding(
                f"GPU {index}",
                Verdict.OK if squares == [0, 1, 4, 9] else Verdict.FAILED,
                f"{name}: a trial kernel gave {squares}",
            )


def _check_backend() -> Iterator[Finding]:
    if metadata.entry_points(group="torch_dynamo_backends", name="kiln"):
        yield Finding("backend", Verdict.OK, 'registered as "kiln"')
    else:
        yield Finding("backend", Verdict.FAILED, "not registered with torch", "Install torchkiln with pip.")


def _check_isa() -> Iterator[Finding]:
    isa, best = current_isa(), supported_isas()[0]
    if isa == best:
        yield Finding("ISA", Verdict.OK, isa.name)
    else:
        yield Finding("ISA", Verdict.WARNING, isa.name, f"This CPU runs {best.name}. Unset KILN_ISA to use it.")


def _check_cache() -> Iterator[Finding]:
    folder = current_cache().folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(1 << 16))
    except OSError as error:
        advice = "Each process will build its kernels anew. Set KILN_CACHE_DIR to a writable folder with free space."
        yield Finding("cache", Verdict.WARNING, f"{folder}: {error.strerror}", advice)
    else:
        yield Finding("cache", Verdict.OK, str(folder))


def _check_compiler() -> Iterator[Finding]:
    compiler = find_compiler()
    if compiler is None:
        yield Finding("compiler", Verdict.FAILED, "not found", missing_compiler_message())
        return
    try:
        yield Finding("compiler", Verdict.OK, f"{compiler}: {compiler.version}")
    except BuildError as error:
        yield Finding("compiler", Verdict.FAILED, error.output, MISSING_COMPILER_ADVICE)
        return
    with _empty_folder() as folder:
        try:
            toolchain = Toolchain(compiler, current_isa(), Cache(Path(folder)))
            yield _try_vectors(toolchain)
            yield _try_threads(toolchain)
            yield from _check_microkernels(toolchain)
        except SettingError as error:
            yield Finding("trial build", Verdict.FAILED, str(error), "Correct or unset the variable.")
        except BuildError as error:
            advice = "The compiler must support C++17 and accept what CXX and KILN_CXXFLAGS add."
            yield Finding("trial build", Verdict.FAILED, error.output, advice)


def _empty_folder() -> tempfile.TemporaryDirectory[str]:
    """For a build that no cache answers; inside the real cache if possible, to load from the same file system."""
    with contextlib.suppress(OSError, SettingError):
        return tempfile.TemporaryDirectory(prefix="kiln-trial-", dir=current_cache().folder, ignore_cleanup_errors=True)
    return tempfile.TemporaryDirectory(prefix="kiln-trial-", ignore_cleanup_errors=True)


def _try_vectors(toolchain: Toolchain) -> Finding:
    started = time.perf_counter()
    answer = toolchain.build(_VECTOR_TRIAL).result().square(7)
    if answer != 49:
        return Finding("trial build", Verdict.FAILED, f"7 * 7 gave {answer}", "Set CXX to another compiler.")
    return Finding("trial build", Verdict.OK, f"built and ran in {time.perf_counter() - started:.2f} s")


def _try_threads(toolchain: Toolchain) -> Finding:
    present = (ctypes.c_int * 2)()
    toolchain.build(_TEAM_TRIAL, openmp=True).result().gather(present)
    if all(present):
        return Finding("OpenMP", Verdict.OK, "a region ran on two threads")
    return Finding("OpenMP", Verdict.OK, "not shared with torch, so kernels have threads of their own")


def _check_microkernels(toolchain: Toolchain) -> Iterator[Finding]:
    if refusal := tile_refusal():
        yield Finding("AMX", Verdict.WARNING, refusal, "It needs Linux 5.16 or later.")
    if not extensions():
        yield Finding("microkernels", Verdict.OK, "portable: this CPU has no dot products of bytes or bfloat16")
        return
    sources = {name: source_files()[f"{routine}.cpp"].read_text("utf-8") for name, routine in _CHOOSING.items()}
    for name, build in {name: toolchain.build(source) for name, source in sources.items()}.items():
        yield microkernel_finding(name, _verdicts(build.result(), _CHOOSING[name]))


def _verdicts(library: ctypes.CDLL, routine: str) -> Iterator[tuple[str, int]]:
    library.kiln_use_dot_products(int(extensions()))
    judge, verdict = library[f"kiln_judge_{routine}"], ctypes.c_int()
    judge.restype = ctypes.c_char_p
    for name in itertools.takewhile(bool, (judge(index, ctypes.byref(verdict)) for index in itertools.count())):
        yield name.decode(), verdict.value


def microkernel_finding(topic: str, verdicts: Iterable[tuple[str, int]]) -> Finding:
    """The candidates come best first, and the last always agrees."""
    passed_over: dict[str, int] = {}
    for chosen, verdict in verdicts:
        if verdict == _AGREES:
            break
        passed_over[chosen] = verdict
    reasons = (
        f"{name} {'failed its check' if why == _DISAGREES else 'is not available'}" for name, why in passed_over.items()
    )
    detail = "; ".join([chosen + ", checked against the portable kernel" * (chosen != "portable"), *reasons])
    if _DISAGREES in passed_over.values():
        return Finding(topic, Verdict.WARNING, detail, "Results are right. Please report this, with the CPU's name.")
    return Finding(topic, Verdict.OK, detail)
