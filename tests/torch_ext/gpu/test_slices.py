"""Seeded slices of the operator database and of the random programs. Their commands take `--target triton`."""

import importlib.util
import random
import sys
import types
import unittest

import pytest
import torch

from ..random_programs import campaign

pytestmark = pytest.mark.slow


@pytest.fixture
def operator_database():
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        # The database imports it for a base class, and a machine with a GPU may have no way to install it.
        sys.modules["expecttest"] = types.ModuleType("expecttest")
        sys.modules["expecttest"].TestCase = unittest.TestCase


@pytest.mark.parametrize("name", ["ldexp", "std", "nn.functional.smooth_l1_loss", "nn.functional.hardswish"])
def test_an_operator_at_extreme_values(name, operator_database):
    from ..op_db.extremes import judge

    outcome = judge(name)
    assert outcome["verdict"] == "right", outcome["why"]


@pytest.mark.parametrize("number", range(30))
def test_an_operator_against_eager(number, device, operator_database):
    from ..op_db.cases import MODES, OPERATORS, applies, judge

    cases = [(name, mode) for name in sorted(OPERATORS) for mode in MODES if applies(name, mode, device.type)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name, mode in random.Random(1).sample(cases, 60)[number::30]:  # Eager may refuse all the first's samples.
            if (outcome := judge(name, mode, max_samples=3, device=device.type))["verdict"] != "no samples":
                break
    assert outcome["verdict"] == "right", f"{name} in {mode}: {outcome['why']}"


@pytest.mark.parametrize("seeds", list(campaign.batches(range(100, 116))), ids=lambda seeds: f"from-{seeds[0]}")
def test_random_programs_against_eager(seeds):
    outcomes = [outcome for outcome in campaign.judge(seeds) if outcome.verdict != "refused by autograd"]
    assert outcomes and [outcome for outcome in outcomes if outcome.verdict != "right"] == []
