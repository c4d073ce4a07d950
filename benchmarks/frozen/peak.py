"""The machine's peak in float32, from a loop of nothing but multiply-adds, and the multiply-adds of a model."""

import ctypes
import time

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from torchkiln.torch_ext.toolchain import current_toolchain

_CHAINS, _STEPS = 12, 5_000_000
_SOURCE = f"""
#include "view.h"
using namespace kiln;
KILN_EXPORT void spin(float* seed, int threads) {{
#pragma omp parallel num_threads(threads)
  {{
    const Floats factor = splat<lane_count>(seed[0]);
    Floats sums[{_CHAINS}];
    KILN_UNROLL for (int i = 0; i < {_CHAINS}; ++i) sums[i] = factor + float(i);
    for (int step = 0; step < {_STEPS}; ++step) {{
      KILN_UNROLL for (int i = 0; i < {_CHAINS}; ++i) sums[i] = fma(factor, factor, sums[i]);
    }}
    KILN_UNROLL for (int i = 1; i < {_CHAINS}; ++i) sums[0] += sums[i];
    seed[1] = reduce_sum(sums[0]);
  }}
}}
"""


def peak_flops() -> float:
    toolchain, threads = current_toolchain(), torch.get_num_threads()
    assert toolchain is not None
    spin, seconds = toolchain.build(_SOURCE, openmp=True).result().spin, []
    for _ in range(15):
        started = time.perf_counter()
        spin((ctypes.c_float * 2)(0.001), threads)
        seconds.append(time.perf_counter() - started)
    return threads * _STEPS * _CHAINS * toolchain.isa.vector_bytes // 2 / min(seconds)


def flops_of(model: nn.Module, args: tuple[Tensor, ...]) -> int:
    """Of products, attention and direct convolutions."""
    # Under any function mode, torch's own transformer layers leave their fused operator, which is not counted.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.device("cpu"):
        model(*args)
    return counter.get_total_flops()
