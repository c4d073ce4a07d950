"""Run as a module, this exits with the fault of the cores, or of the GPU that it is given.

It is a process of its own because a failing device may hang or crash whatever touches it.
"""

import hashlib
import math
import os
import sys

_DIGEST = "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"  # Of a million "a", from FIPS 180.
_SIDE = 256


def check_cores() -> str | None:
    for cpu in sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [None]:
        if cpu is not None:
            os.sched_setaffinity(0, [cpu])
        roots = sum(math.sqrt(number * number) for number in range(1, 1001))
        if roots != 500_500 or hashlib.sha256(b"a" * 10**6).hexdigest() != _DIGEST:
            return f"CPU {cpu} computes wrongly"
    return None


def check_gpu(gpu_id: str) -> str | None:
    from .gpus import gpu_fault, is_exclusive

    if fault := gpu_fault(gpu_id):
        return fault
    if is_exclusive(gpu_id):  # The product would fail beside an instance, or keep one from starting.
        return None
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu_id
    import torch

    # Small integers, so that the product is exact in any order and precision.
    matrix = (torch.arange(_SIDE * _SIDE) % 7).view(_SIDE, _SIDE).float()
    try:
        product = (matrix.cuda() @ matrix.cuda()).cpu()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0]
        return None if "out of memory" in cause else f"it cannot compute: {cause}"  # Full is not broken.
    return None if torch.equal(product, matrix @ matrix) else "it computes wrongly"


if __name__ == "__main__":
    sys.exit(check_gpu(sys.argv[1]) if sys.argv[1:] else check_cores())
