"""A seeded slice of the random programs, and proof that their judge notices faults."""

import pytest
import torch

from torchkiln.torch_ext.lowering.table import LOWERINGS

from .campaign import batches, judge
from .generator import generate

aten = torch.ops.aten


@pytest.mark.parametrize("seeds", list(batches(range(24))), ids=lambda seeds: f"from-{seeds[0]}")
def test_against_eager(seeds):
    outcomes = [outcome for outcome in judge(seeds) if outcome.verdict != "refused by autograd"]
    assert outcomes and [outcome for outcome in outcomes if outcome.verdict != "right"] == []


@pytest.mark.slow
def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.triu.default, LOWERINGS[aten.tril.default])
    seeds = (seed for seed in range(1000) if ".triu(" in str(generate(seed)))
    wrong = next(outcome for seed in seeds for outcome in judge([seed]) if outcome.verdict == "wrong")
    [statement] = [line for line in wrong.details.splitlines() if line.startswith("    v")]
    assert ".triu(" in statement
