"""What the fingerprints of frozen weights add to a call, timed in pairs with the comparison switched off."""

import functools
import gc
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchkiln.torch_ext.weights.freezing.prologue import _Entry

from .. import workloads
from ..contestants import prepare
from ..machine import describe_machine
from ..tables import Rows, print_markdown
from ..timing import paired_speedup

_WORKLOADS = "mlp-b1", "ranker-b1", "ranker-b256", "minilm-b1-s16", "mobilenetv3-b1"  # The shortest calls.
_ROUNDS, _BLOCK_SECONDS = 1000, 0.001  # Short blocks, since the difference is smaller than the machine's drift.


def _seconds(checks: Mapping[_Entry, Any], step: Callable[[], object]) -> float:
    for entry, check in checks.items():
        entry.has_changed = check
    calls, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < _BLOCK_SECONDS:
        step()
        calls += 1
    return seconds / calls


def rows() -> Rows:
    yield ["workload", "added"]
    for name in _WORKLOADS:
        torch.compiler.reset()
        model, args = workloads.build(name)
        earlier = {each for each in gc.get_objects() if type(each) is _Entry}
        (step := functools.partial(prepare(model, "kiln", options={"freeze": True}), *args))()
        on = {each: each.has_changed for each in gc.get_objects() if type(each) is _Entry and each not in earlier}
        off = dict.fromkeys(on, operator.is_)
        times = [_seconds(checks, step) for _ in range(_ROUNDS // 2) for checks in (on, off, off, on)]
        yield [name, f"{paired_speedup(times[::4] + times[3::4], times[1::4] + times[2::4]) - 1:.1%}"]


if __name__ == "__main__":
    with torch.no_grad():
        print_markdown(rows())
    print(f"\n{describe_machine()}")
