"""One row through 512 MiB or more of linear layers, in each format, beside a loop that only reads as many bytes."""

import ctypes
import functools
import math
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchkiln.torch_ext import Program, export, load
from torchkiln.torch_ext.toolchain import current_toolchain
from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import Step, paired_speedup, take_turns

_WIDTH, _LAYERS, _BYTES, _ROUNDS = 4096, 16, 512 << 20, 20
_MAX_ERROR = {None: 0.02, "int8": 0.08, "int8-weights": 0.06, "int4": 0.4}  # After all the layers.
_STREAMS = 1, 2, 4  # Of each thread. Which reads fastest depends on the CPU.
_SOURCE = """
#include <omp.h>
#include "view.h"
using namespace kiln;
KILN_EXPORT void read_all(float* data, int64_t count, int threads, int streams) {
#pragma omp parallel num_threads(threads)
  {
    const int64_t length = count / threads / streams / 16 * 16;
    float* first = data + omp_get_thread_num() * streams * length;
    Vec<int32_t, lane_count> seen = {};
    for (int64_t i = 0; i < length; i += 16) {
      for (const float* line = first + i; line < first + streams * length; line += length) {
        __builtin_prefetch(line + 512);
        for (int j = 0; j < 16; j += lane_count) seen |= load<lane_count>((const int32_t*)line + j);
      }
    }
    store((int32_t*)first, seen);
  }
}
"""


def _run_each(programs: Sequence[Program], x: torch.Tensor) -> None:
    for program in programs:
        program(x)


def _read(read_all: Any, data: torch.Tensor, streams: int) -> None:
    read_all(ctypes.c_void_p(data.data_ptr()), ctypes.c_int64(len(data)), torch.get_num_threads(), streams)


def bare_loops(size: int) -> dict[str, Step]:
    """Each only reads so many bytes."""
    toolchain = current_toolchain()
    assert toolchain is not None
    read_all, data = toolchain.build(_SOURCE, openmp=True).result().read_all, torch.ones(size // 4)
    return {f"{streams} streams": functools.partial(_read, read_all, data, streams) for streams in _STREAMS}


def rows(folder: Path) -> Rows:
    model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH, bias=False, dtype=torch.bfloat16) for _ in range(_LAYERS)))
    x = torch.randn(1, _WIDTH, dtype=torch.bfloat16)
    yield ["quantize", "MiB", "ms", "GB/s", "share of the bare loop's"]
    for option, most_error in _MAX_ERROR.items():
        export(model, (x,), path := folder / f"{option}.kiln", options={"quantize": option})
        # Smaller weights would partly stay in cache, so several copies of the file run in turn.
        copies = [shutil.copy(path, folder / f"{n}.kiln") for n in range(math.ceil(_BYTES / path.stat().st_size))]
        programs = list(map(load, copies))
        size = len(programs) * path.stat().st_size
        if not (error := relative_error(programs[0](x), model(x))) <= most_error:
            raise RuntimeError(f"With quantize={option!r} the relative error is {error:.2f}.")
        loops = bare_loops(size)
        times = take_turns({"kiln": functools.partial(_run_each, programs, x), **loops}, _ROUNDS)
        share, seconds = min(paired_speedup(times[x], times["kiln"]) for x in loops), statistics.median(times["kiln"])
        yield [option or "none", size / 2**20, seconds * 1e3, size / seconds / 1e9, f"{share:.0%}"]
        for each in path, *copies:
            Path(each).unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        print_markdown(rows(Path(scratch)))
    print(f"\n{describe_machine()}")
