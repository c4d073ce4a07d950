import pytest

from benchmarks.sweep.contestants import Finish
from benchmarks.sweep.race import summary


def test_the_target_is_the_highest_accuracy_that_every_sweep_reaches():
    sweeps = {
        "kiln": [Finish(10, 0.875), Finish(20, 0.9)],
        "eager": [Finish(15, 0.8), Finish(30, 0.872), Finish(60, 0.88), Finish(80, 0.85)],
    }
    _, kiln, eager = summary([sweeps])
    assert kiln[1:] == pytest.approx([20, 90, 20, 1, 10, 1, 10, 1])
    assert eager[1:] == pytest.approx([80, 88, 60, 3, 30, 3, 30, 3])
