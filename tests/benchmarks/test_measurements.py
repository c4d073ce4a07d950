import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks import accuracy, memory, workloads
from benchmarks.contestants import prepare
from benchmarks.operators import computing_operators
from benchmarks.timing import paired_speedup, take_turns


def test_paired_ratios_see_through_drift_and_outliers():
    assert paired_speedup([2, 20, 200, 2, 2], [1, 10, 100, 1, 50]) == 2


def test_contestants_take_turns_in_blocks_of_equal_length():
    now, calls = [0.0], []

    def step(name, seconds):
        calls.append(name)
        now[0] += seconds

    steps = {"fast": lambda: step("fast", 0.001), "slow": lambda: step("slow", 0.1)}
    times = take_turns(steps, rounds=2, clock=lambda: now[0])
    assert times == {"fast": pytest.approx([0.001] * 2), "slow": pytest.approx([0.1] * 2)}
    assert calls[-62:] == ["fast"] * 30 + ["slow"] * 2 + ["fast"] * 30


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([4.0, 1.0], [4.0, 0.0], 0.25),
        ([0.0], [0.0], 0.0),
        ([1.0], [0.0], math.inf),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
        ([1], [1.0], math.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert accuracy.relative_error(torch.tensor(actual), torch.tensor(expected)) == error


@pytest.mark.parametrize("name", workloads.TRAINING)
def test_a_training_step_without_dropout_is_repeatable(name):
    model, args = workloads.build(name)
    steady = accuracy.without_dropout(model)
    assert steady.training
    assert accuracy.training_error(steady, steady, args) < 1e-6


def test_a_wrong_gradient_behind_a_right_loss_is_caught():
    model, args = workloads.build("train-mlp")
    model = accuracy.without_dropout(model)

    def doubled_gradient(*args):
        loss = model(*args)
        return 2 * loss - loss.detach()

    assert accuracy.training_error(doubled_gradient, model, args) == pytest.approx(1)


def test_contestants_share_no_dynamo_cache_entries():
    model, args = workloads.build("mlp-b1")
    contestants = [prepare(model, backend) for backend in ("eager", "aot_eager", "eager")]
    for compiled in contestants:
        compiled(*args)
    for compiled in contestants:
        assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(type(compiled._orig_mod).forward)) == 1


def test_views_and_allocations_are_not_computing_but_hidden_copies_are():
    x, layer = torch.ones(4, 4), nn.Linear(4, 4)
    assert computing_operators(lambda: (x.t()[1:].unsqueeze(0), x.reshape(16), torch.empty_like(x))) == {}
    assert computing_operators(lambda: layer(x).t().reshape(16)) == {"aten::linear": 1, "aten::clone": 1}


@pytest.mark.slow
@pytest.mark.skipif(not memory.can_measure(), reason="needs Linux's page tables")
def test_peak_memory_counts_arenas_and_temporaries_but_not_weights_or_leftovers():
    code = """if True:
        import mmap, torch
        from benchmarks import memory
        memory.use_small_pages()
        model = torch.nn.Linear(4096, 4096)
        expected = model.weight.clone()
        memory.exempt(model, ())
        assert torch.equal(model.weight, expected)
        arena = torch.frombuffer(mmap.mmap(-1, 16 << 20, mmap.MAP_PRIVATE), dtype=torch.uint8)
        def step():
            model.weight.sum()
            arena.fill_(1)
            for _ in range(3):
                torch.ones(32 << 20, dtype=torch.uint8)
        print(memory.peak_bytes(step))
    """
    root, environment = Path(memory.__file__).parents[1], os.environ | memory.ENVIRONMENT
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, env=environment)
    assert int(output) / 2**20 == pytest.approx(16 + 32, abs=6)
