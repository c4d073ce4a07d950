"""The parts of the tuner's races that need no peer installed."""

import numpy as np
import pytest

from benchmarks.tuning import curves, race
from benchmarks.tuning.problems import EDGES, with_nan


@pytest.mark.parametrize("edge", EDGES)
def test_nan_covers_three_tenths_of_the_space(edge):
    problem = with_nan(edge, 3, 0)
    points = np.random.default_rng(0).random((4000, 3)).tolist()
    losses = [problem.loss(problem.space.from_unit(point)) for point in points]
    assert np.isnan(losses).mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.usefixtures("two_threads")  # It undoes the race's setting afterwards.
def test_a_race_prints_a_row_for_each_problem(capsys):
    race.main(["--only", "nan", "--tuners", "random", "--seeds", "1"])
    rows = [line.split("|")[1].strip() for line in capsys.readouterr().out.splitlines() if "|" in line]
    assert rows[2:] == list(EDGES)


def test_replayed_rules_save_epochs_and_keep_the_best():
    runs = [({}, [level / 100 + 0.1 / epoch for epoch in range(1, curves.EPOCHS + 1)]) for level in range(30)]
    _, none, *rules = curves.race_stopping(runs, [], seeds=1)
    assert none[1] == 0
    assert all(saved > 30 and best == none[2] for _, saved, best, _ in rules)
