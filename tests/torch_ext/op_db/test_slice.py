"""A seeded slice of the operator database. `python -m tests.torch_ext.op_db` runs all of it."""

import random

import pytest

from .cases import MODES, OPERATORS, applies, judge

pytestmark = pytest.mark.slow

CASES = [(name, mode) for name in sorted(OPERATORS) for mode in MODES if applies(name, mode)]


@pytest.mark.parametrize(("name", "mode"), random.Random(0).sample(CASES, 60))
def test_against_eager(name, mode):
    outcome = judge(name, mode, max_samples=3)
    assert outcome["verdict"] == "right", outcome["why"]
