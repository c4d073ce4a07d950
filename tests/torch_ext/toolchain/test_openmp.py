import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from torchkiln.torch_ext.toolchain import BuildError, current_toolchain

# Each thread writes its slot, waits, and adds up everyone's.
SOURCE = """
#include <omp.h>
#include "team.h"
KILN_EXPORT void run(int threads, int step, double scale, int* slots, int* sums) {
#pragma omp parallel num_threads(threads)
  {
    int rank = omp_get_thread_num();
    slots[rank] = int(scale * step) * (rank + 1);
#pragma omp barrier
    for (int i = 0; i < omp_get_num_threads(); ++i) sums[rank] += slots[i];
  }
}
"""

NO_OPENMP = 'case "$*" in *-fopenmp*) echo "unsupported option -fopenmp"; exit 1;; esac'


def sums(library, threads):
    slots, totals = (ctypes.c_int * 4)(), (ctypes.c_int * 4)()
    library.run(threads, 4, ctypes.c_double(2.5), slots, totals)
    return list(totals)


@pytest.fixture(params=["g++", "clang++"])
def library(request, monkeypatch):
    if shutil.which(request.param) is None:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CXX", request.param)
    return current_toolchain().build(SOURCE, openmp=True).result()


def test_a_region_has_the_threads_that_it_asks_for(library):
    assert sums(library, 3) == [60, 60, 60, 0]
    assert sums(library, 1) == [10, 0, 0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_region_runs_on_the_threads_of_torch(library):
    torch.ones(1 << 20).sin()
    threads = set(os.listdir("/proc/self/task"))
    sums(library, min(4, torch.get_num_threads()))
    assert set(os.listdir("/proc/self/task")) <= threads
    files = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    files = {file for file in files if "scikit_learn" not in file}  # Other tests import it, and it brings its own.
    assert len([file for file in files if Path(file).name.startswith(("libgomp", "libomp", "libiomp"))]) == 1


def test_without_openmp_a_region_has_one_thread(wrap_compiler):
    wrap_compiler(NO_OPENMP)
    assert sums(current_toolchain().build(SOURCE, openmp=True).result(), 3) == [10, 0, 0, 0]


def test_a_fault_in_a_pragma_is_not_mistaken_for_a_lack_of_openmp():
    with pytest.raises(BuildError, match="undeclared"):
        current_toolchain().build(SOURCE.replace("(threads)", "(undeclared)"), openmp=True).result()
