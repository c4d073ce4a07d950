"""`mode="max-autotune"` in C++. Where a winner is asserted, the test sets the times."""

import pytest
import torch
from torch import nn

from torchkiln.torch_ext import autotuning
from torchkiln.torch_ext.graph.layers import Tactic
from torchkiln.torch_ext.toolchain.cache import Cache

from ...harness import Compiled

pytestmark = pytest.mark.slow


@pytest.fixture
def tuned(monkeypatch, two_threads):
    """Gives the compiled model and the tactics that were timed. Choices are kept for this test alone."""
    choices, prepare, timed = {}, autotuning._Tuner.prepare, []
    monkeypatch.setattr(Cache, "recall", lambda self, key: choices.get(key, ""))
    monkeypatch.setattr(Cache, "remember", lambda self, key, choice: choices.update({key: choice}))

    def run(model, x, seconds=None, **options):
        def noting(self, layer, tactic):
            timed.append(tactic)
            return (lambda: seconds(tactic)) if seconds else prepare(self, layer, tactic)

        monkeypatch.setattr(autotuning._Tuner, "prepare", noting)
        if seconds:
            monkeypatch.setattr(autotuning, "_seconds_a_call", lambda step: step())
        timed.clear()
        torch._dynamo.reset()
        return Compiled(model, mode="max-autotune", **options).check(x), timed[:]

    return run


def layer():
    return nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 12, 12).contiguous(memory_format=torch.channels_last)


def test_real_timing_tries_every_algorithm_shows_progress_and_is_remembered(tuned, capsys):
    model, x = layer()
    _, timed = tuned(model, x, freeze=True)
    assert {(each.routine, each.winograd) for each in timed} == {
        ("plain", 0),
        ("library", 0),
        ("packed", 0),
        ("packed", 2),
        ("packed", 4),
    }
    assert "Auto-tuning" in capsys.readouterr().err
    assert tuned(model, x, freeze=True)[1] == []


def test_the_fastest_algorithm_and_split_are_used(tuned):
    def seconds(tactic):
        return 9 - 4 * (tactic.winograd == 2) - (tactic.row_parts == 2)

    compiled, _ = tuned(*layer(), seconds, freeze=True)
    [kernel] = compiled.compilations[0].sources
    assert kernel.routine.contraction.tactic == (2, 0, 2)


def test_the_library_may_win_but_not_by_a_hair(tuned):
    model, x = nn.Linear(40, 50), torch.randn(9, 40)
    compiled, _ = tuned(model, x, lambda tactic: 1 if tactic == Tactic("library") else 2)
    assert [each.reason for each in compiled.report.fallbacks] == ["auto-tuning found ATen faster"]
    compiled, _ = tuned(model, x[1:], lambda tactic: 1.9 if tactic == Tactic("library") else 2)
    assert not compiled.fallbacks


def test_out_of_time_the_heuristics_stand(tuned, caplog):
    assert tuned(*layer(), freeze=True, tuning_seconds=0)[1] == []
    assert "ran out of time for 1 of 1" in caplog.text
