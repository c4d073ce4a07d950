import itertools
import random
import re
from pathlib import Path

import pytest
import torch

from torchkiln.torch_ext.ir.index import Symbol, size_text
from torchkiln.torch_ext.ir.tensor import Buffer
from torchkiln.torch_ext.scheduling.memory import ALIGNMENT, plan_memory

N = Symbol("n", 10, minimum=1)


def vector(length):
    return Buffer((length,), torch.float32, strides=(1,))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_buffers_that_are_alive_together_never_overlap(seed, symbolic):
    rng = random.Random(seed)
    lifetimes = {}
    for _ in range(40):
        start, scale = rng.randrange(20), rng.choice([1, N, N * N]) if symbolic else 1
        lifetimes[vector(scale * rng.randint(1, 500))] = range(start, start + rng.randint(1, 5))
    plan = plan_memory(lifetimes)

    for n in (1, 10, 333):
        values = {"n": n}
        for name, text in plan.offsets.items():
            values[name] = eval(text, values)
        starts = {buffer: eval(str(place), values) for buffer, place in plan.places.items()}
        ends = {buffer: start + 4 * eval(str(size_text(buffer.elements)), values) for buffer, start in starts.items()}
        assert all(start % ALIGNMENT == 0 for start in starts.values())
        assert max(ends.values()) <= eval(str(plan.total_bytes), values)
        for a, b in itertools.combinations(lifetimes, 2):
            assert set(lifetimes[a]).isdisjoint(lifetimes[b]) or ends[a] <= starts[b] or ends[b] <= starts[a]


def test_a_chain_needs_two_buffers():
    assert plan_memory({vector(1024): range(step, step + 2) for step in range(30)}).total_bytes == 2 * 4096


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_large_result_asks_for_huge_pages_and_is_an_ordinary_tensor(dynamic):
    rows = torch.arange(3000.0)
    result = torch.compile(lambda x: x[:, None] + x, backend="kiln", dynamic=dynamic)(rows)
    assert torch.equal(result, rows[:, None] + rows)
    middle = result.data_ptr() + result.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)]
    assert ("hg" in flags.split()) == Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert result.resize_(3001, 3000)[1, 1] == 2
