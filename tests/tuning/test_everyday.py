"""Scores, metrics, constraints, attributes, callbacks, and acting on a study."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from torchkiln.tuning import (
    Choice,
    Float,
    Int,
    State,
    Study,
    StudySpec,
    TrialRecord,
    TrialsFailed,
    current_trial,
    report,
    tune,
)
from torchkiln.tuning.importance import importances
from torchkiln.tuning.policies import GPBandit, GridSearch, history
from torchkiln.tuning.space import Space
from torchkiln.tuning.storage.store import UnknownStudy

QUIET = {"name": "s", "seed": 0, "progress": False}
X = {"x": Float(0, 1)}


def test_a_trial_is_scored_by_its_best_step_within_the_constraints():
    @tune(**X)
    def train(x):
        for value, size in (5, 1), (3, 2), (1, 99), (4, 3), (math.nan, 4):
            yield {"value": value, "size": size, "label": "no number"}

    best = train.optimize(1, value="best", constraints={"size": (None, 50)}, **QUIET).best
    assert (best.state, best.value, best.metrics) == ("completed", 3, {"size": 2})
    assert best.curve == {0: 5, 1: 3, 2: 1, 3: 4} and Study.load("s").best == best
    with pytest.raises(ValueError, match="has value='best'"):
        train.optimize(2, **QUIET)


def test_a_metric_from_after_the_best_step_counts_unless_that_step_had_its_own():
    @tune(**X)
    def train(x):
        yield {"value": 1, "size": 1, "spread": math.nan}
        yield {"value": 2, "size": 2, "spread": 2, "memory": 5}
        return {"value": 2, "latency": 10}

    best = train.optimize(1, value="best", constraints={"latency": (None, 50)}, **QUIET).best
    assert (best.value, best.metrics) == (1, {"size": 1, "memory": 5, "latency": 10})


@pytest.mark.parametrize("bounds", [(None, 0.8), (0.7, 0.8)])
def test_the_search_finds_the_edge_of_a_constraint_and_best_keeps_within_it(bounds):
    @tune(x=Float(0, 1), y=Float(0, 1))
    def train(x, y):
        report((x - 1) ** 2 + (y - 1) ** 2, latency=x + y)

    study = train.optimize(25, constraints={"latency": bounds}, storage="sqlite://", **QUIET)
    assert study.best.metrics["latency"] <= 0.8 and 0.72 <= study.best.value < 0.74 and study.pareto == [study.best]


def test_a_constraint_that_nothing_meets_is_named():
    study = tune(**X)(lambda x: x).optimize(2, constraints={"latnecy": (None, 1)}, **QUIET)
    with pytest.raises(ValueError, match="None has reported 'latnecy'"):
        _ = study.best
    for constraints in {"a": 5}, {"a": (2, 1)}, {"a": (None, "1")}:
        with pytest.raises(ValueError, match="is a pair"):
            Study("t", X, constraints=constraints)


def test_where_seconds_count_the_search_prefers_what_is_quick():
    """The loss does not depend on y, and the seconds do."""
    points = np.random.default_rng(0).random((12, 2)).tolist()
    trials = [
        TrialRecord(n, State.COMPLETED, {"x": x, "y": y}, (x - 0.4) ** 2, seconds=100**y, reports=1)
        for n, (x, y) in enumerate(points)
    ]
    mirrored = [replace(each, seconds=100 / each.seconds) for each in trials]
    spec = StudySpec(Space(X | {"y": Float(0, 1)}), counts_seconds=True)
    low, high = (GPBandit().suggest(spec, each, 1, np.random.default_rng(0))[0]["y"] for each in (trials, mirrored))
    assert low + 0.3 < high


def test_attributes_and_metrics_are_stored_at_once_and_also_later(storage):
    @tune(**X)
    def train(x):
        current_trial().attrs["path"], current_trial().metrics["size"] = Path("a"), np.float32(2)
        return {"loss": x, "speed": 7}

    best = train.optimize(1, {"loss": "minimize"}, storage=storage, **QUIET).best
    best.attrs.update(note={"seen": (1, 2)}, gone=1)
    del best.attrs["gone"]
    loaded = Study.load("s", storage).best
    assert (loaded.attrs, loaded.metrics) == ({"path": "a", "note": {"seen": [1, 2]}}, {"size": 2, "speed": 7})
    with pytest.raises(TypeError, match="not JSON"):
        best.attrs["model"] = object()
    with pytest.raises(ValueError, match=r"trial\.directory"):
        best.attrs["text"] = "a" * 200_000


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_callbacks_hear_each_trial_here_and_can_stop_the_study(workers):
    heard = []

    def stop_at_three(study, trial):
        heard.append(trial.number)
        if len(heard) == 3:
            study.stop()

    train = tune(**X)(lambda x: time.sleep(0.02) or x)
    study = train.optimize(500, workers=workers, policy="random", callbacks=[stop_at_three], **QUIET)
    assert sorted(heard) == list(range(len(study.trials))) and len(heard) < (4 if workers == 1 else 100)
    assert len(train.optimize(len(heard) + 1, policy="random", **QUIET).trials) == len(heard) + 1


def test_prune_leaves_the_function_with_or_without_a_value():
    @tune(**X)
    def train(x):
        if current_trial().number:
            yield 1
        current_trial().prune()
        raise AssertionError

    study = train.optimize(2, **QUIET)
    study.suggest().prune()
    assert [(each.state, each.value) for each in study.trials] == [("stopped", None), ("stopped", 1), ("stopped", None)]


def test_retry_runs_the_failed_again(storage):
    broken = [True]
    train = tune(**X)(lambda x: 1 / 0 if broken and current_trial().number == 1 else x)
    study = train.optimize(3, storage=storage, **QUIET)
    assert "torchkiln" not in study.trials[1].note and "/tuning/workers/" not in study.trials[1].note
    [failed] = study.retry()
    study = train.optimize(3, storage=storage, **QUIET)
    assert (study.trials[3].params, study.trials[3].state) == (failed.params, "completed")
    with pytest.raises(ValueError, match="Trial 0 has not failed"):
        study.retry(0)


def test_arguments_that_made_every_trial_fail_can_be_repaired_after_a_retry(storage):
    train = tune(**X)(lambda x, divisor: x / divisor)
    with pytest.raises(TrialsFailed):
        train.optimize(3, fixed={"divisor": 0}, storage=storage, **QUIET)
    retried = Study.load("s", storage).retry()
    study = train.optimize(3, fixed={"divisor": 1}, storage=storage, **QUIET)
    assert [each.value for each in study.trials[3:]] == [each.params["x"] for each in retried]


def test_a_deleted_study_is_gone_and_its_name_is_free(storage):
    other, study = (Study(name, X, storage=storage) for name in "ab")
    for each in other, study:
        each.suggest().report(1)
    study.delete()
    with pytest.raises(UnknownStudy):
        Study.load("b", storage)
    assert not Study("b", X, storage=storage).trials and other.trials[0].curve == {0: 1}
    with pytest.raises(UnknownStudy, match="another study"):
        study.delete()


def test_the_policy_fills_in_what_is_not_enqueued():
    study = Study("s", X | {"kind": Choice("a", "b", "c"), "y": Float(0, 1).when(kind="c")}, storage="sqlite://")
    study.enqueue(y=0.25)
    study.enqueue(y=0.25)
    first, second = study.suggest().params, study.suggest().params
    assert first["kind"] == second["kind"] == "c" and first["y"] == second["y"] == 0.25 and first != second


@pytest.mark.parametrize("policy", ["gp", "random", GridSearch()])
def test_ranges_with_a_step(policy):
    study = tune(x=Float(0.1, 0.45, step=0.1), n=Int(8, 25, step=8))(lambda x, n: x).optimize(
        12, policy=policy, **QUIET
    )
    assert {tuple(each.params.values()) for each in study.trials} == {
        (x, n) for x in (0.1, 0.2, 0.3, 0.4) for n in (8, 16, 24)
    }
    assert Study.load("s").spec.space == study.spec.space
    with pytest.raises(ValueError, match="plus a multiple of 8"):
        study.enqueue(x=0.1 + 0.2, n=9)
    for wrong in Float(1, 2, log=True, step=1), Float(0, 1, step=0), Int(0, 4, step=0.5):
        with pytest.raises(ValueError, match="its step"):
            tune(x=wrong)


@pytest.mark.parametrize(
    ("values", "state", "curve"),
    [
        ((math.inf, 2), "completed", {1: 2}),
        ((math.inf,) * 2, "infeasible", {}),
        ((2, math.inf, 1), "infeasible", {0: 2}),
    ],
)
def test_infinity_may_only_come_before_the_first_number(values, state, curve):
    [trial] = tune(**X)(lambda x: (yield from values)).optimize(1, **QUIET).trials
    assert (trial.state, trial.curve) == (state, curve)


def test_a_direct_call_returns_the_last_report():
    assert tune(**X)(lambda x: report(1) or report(x))(0.5) == 0.5


def test_what_takes_records_takes_trials():
    study = tune(x=Float(0, 1), y=Float(0, 1))(lambda x, y: x).optimize(8, policy="random", **QUIET)
    assert next(iter(importances(study.spec, study.trials))) == "x" and study.spec.pareto(study.trials) == [study.best]


@pytest.mark.parametrize("policy", ["random", "quasirandom"])
def test_a_random_trial_does_not_read_the_history(policy, monkeypatch):
    monkeypatch.delattr(history.History, "__init__")
    assert len(tune(**X)(lambda x: x).optimize(5, policy=policy, **QUIET).trials) == 5


def test_a_returned_value_counts_only_if_it_is_the_best():
    train = tune(**X)(lambda x: report(2) or [3, 1][current_trial().number])
    assert [each.value for each in train.optimize(2, value="best", **QUIET).trials] == [2, 1]
