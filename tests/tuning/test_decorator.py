"""`@tune` in one process."""

import contextvars
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from torchkiln.tuning import (
    Choice,
    Discrete,
    Float,
    Infeasible,
    Int,
    Policy,
    Study,
    TrialsFailed,
    current_trial,
    report,
    tune,
)

QUICK = {"storage": "sqlite://", "seed": 0, "policy": "random"}


@tune(x=Float(-2, 2), shape=Choice("round", "sharp"), edge=Float(0, 1).when(shape="sharp"))
def descend(x, shape, edge=0.0, epochs=3):
    """A docstring."""
    for epoch in range(epochs):
        yield (x - 1) ** 2 + edge + 1 / (1 + epoch)


def test_with_nothing_set_up(capsys):
    study = descend.optimize(trials=12)
    assert Path("kiln-studies.db").exists()
    assert f"name={study.name!r}" in capsys.readouterr().err
    assert [trial.state for trial in study.trials] == ["completed"] * 12
    assert descend(**study.best.params) == study.best.value == study.best.curve[2]
    assert descend.__doc__ == "A docstring."
    assert descend.optimize(trials=1).name != study.name


def test_trials_are_a_total_over_runs_and_fixed_arguments_arrive():
    descend.optimize(trials=2, name="a", policy="random", fixed={"epochs": 1})
    study = descend.optimize(trials=5, name="a", policy="random", fixed={"epochs": 1})
    assert [len(trial.curve) for trial in study.trials] == [1] * 5


class StopAtTwo(Policy):
    def stop(self, spec, trials):
        return [trial.number for trial in trials if len(trial.curve) == 2]


def test_stopping_unwinds_a_callback_and_closes_a_generator():
    closed = []

    def by_callback(x):
        for step in range(5):
            try:
                report(torch.tensor(step + 0.5))
            except Exception:
                closed.append("caught")

    def by_yield(x):
        try:
            yield from (step + 0.5 for step in range(5))
        finally:
            closed.append(current_trial().number)

    for function in by_callback, by_yield:
        [trial] = tune(x=Float(0, 1))(function).optimize(1, stopping=StopAtTwo(), **QUICK).trials
        assert (trial.state, trial.value) == ("stopped", 1.5)
    assert closed == [0]
    assert current_trial() is None and report(1.0) is None


def test_threads_that_a_trial_starts_report_to_it_and_are_not_unwound():
    @tune(x=Float(0, 1))
    def train(x):
        with ThreadPoolExecutor(3) as pool:
            assert pool.submit(current_trial).result() == current_trial()
            list(pool.map(report, [x] * 6))
        yield x
        yield 9

    first, second = train.optimize(2, stopping=StopAtTwo(), **QUICK).trials
    for trial in first, second:
        assert (trial.state, trial.curve) == ("stopped", dict.fromkeys(range(7), trial.params["x"]))


def test_a_thread_from_an_earlier_trial_reports_only_with_a_context():
    @tune(x=Float(0, 1))
    def train(x):
        pool.submit(report, 1).result()
        pool.submit(contextvars.copy_context().run, report, 2).result()

    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="cannot tell which trial"):
        assert [trial.curve for trial in train.optimize(2, **QUICK).trials] == [{0: 1, 1: 2}, {0: 2}]


def test_a_thread_never_reports_to_another_trial_in_its_process():
    both = threading.Barrier(2, timeout=60)

    @tune(x=Float(0, 1))
    def train(x):
        both.wait()
        with ThreadPoolExecutor(1) as own:
            own.submit(report, 1).result()
        both.wait()
        return x

    with ThreadPoolExecutor(2) as pool, pytest.warns(UserWarning, match="cannot tell which trial"):
        studies = list(pool.map(lambda _: train.optimize(1, **QUICK), range(2)))
    assert [study.best.curve for study in studies] == [{}, {}]


def test_a_method_is_tuned_and_called_with_its_self():
    class Experiment:
        offset = 10

        @tune(x=Float(0, 1))
        def train(self, x):
            return x + self.offset

    best = Experiment().train.optimize(2, **QUICK).best
    assert Experiment().train(**best.params) == best.value >= 10


def test_a_space_and_a_seed_from_numpy():
    space = {"n": Int(1, np.int64(3)), "d": Discrete(np.arange(2)), "x": Float(np.float32(0), 1).when(n=np.int64(1))}
    tune(**space)(lambda n, d, x=0: n).optimize(1, name="a", seed=np.int64(1), policy="random")
    assert Study.load("a").spec.space == {"n": Int(1, 3), "d": Discrete(0, 1), "x": Float(0, 1).when(n=1)}


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "parameter",
    [
        Int(0, 2**63 - 1),
        Int(1 - 2**63, 2**64 - 1),
        Int(1, 2**63 - 1, log=True),
        Int(2**62 + 1, 2**62 + 9),
        Float(0, 2**63 - 1),
    ],
    ids=repr,
)
def test_bounds_that_a_float_cannot_hold(parameter, sign):
    study = tune(n=parameter)(lambda n: sign * (n - parameter.low)).optimize(7, storage="sqlite://", seed=0)
    values = [trial.params["n"] for trial in study.trials] + [
        parameter.admit(parameter.from_unit(end)) for end in (0, 1)
    ]
    kind = int if isinstance(parameter, Int) else float
    assert all(type(n) is kind and kind(parameter.low) <= n <= kind(parameter.high) for n in values)
    assert len(set(values[:7])) == 7


@pytest.mark.parametrize("parameter", [Float(-1e308, 1e308), Int(0, 10**400)], ids=["span", "bound"])
def test_a_range_beyond_floats_is_refused(parameter):
    with pytest.raises(ValueError, match=r"Parameter 'x'.*(wider than a float|finite)"):
        tune(x=parameter)


def test_several_values_in_a_condition():
    assert Float(0, 1).when(n=range(2, 4)) == Float(0, 1).when(n=[2, 3])
    with pytest.raises(ValueError, match=r"'x' depends on .* in a list, not a tuple"):
        tune(n=Int(1, 3), x=Float(0, 1).when(n=(2, 3)))


def test_each_way_that_a_trial_can_end():
    def fault(error):
        raise error

    endings = [
        (lambda: 1, "completed", None),
        (lambda: math.nan, "infeasible", "nan"),
        (lambda: report(1) or report(math.inf) or fault(AssertionError("it went on")), "infeasible", "inf"),
        (lambda: fault(Infeasible("too deep")), "infeasible", "too deep"),
        (lambda: torch.empty(2**60, dtype=torch.uint8), "infeasible", "Out of memory"),
        (lambda: fault(torch.OutOfMemoryError("CUDA out of memory")), "infeasible", "Out of memory"),
        (lambda: 1 / 0, "failed", "1 / 0"),
        (lambda: None, "failed", "has no value"),
        (lambda: "0.5", "failed", "must be a number"),
        (lambda: torch.ones(3), "failed", "not an array of shape (3,)"),
    ]
    function = tune(x=Float(0, 1))(lambda x: endings[current_trial().number][0]())
    for trial, (_, state, note) in zip(function.optimize(len(endings), **QUICK).trials, endings, strict=True):
        assert trial.state == state
        assert note is None or note in trial.note


def test_a_run_stops_when_its_first_trials_all_fail():
    with pytest.raises(TrialsFailed, match=r"(?s)Trial 2, with.*KeyError: 'typo'"):
        tune(x=Float(0, 1))(lambda x: {}["typo"]).optimize(50, name="a")
    assert len(Study.load("a").trials) == 3


def test_an_interrupted_study_resumes_with_the_same_parameters_and_folder():
    @tune(x=Float(0, 1))
    def train(x):
        checkpoint = current_trial().directory / "checkpoint"
        if current_trial().number == 1:
            checkpoint.write_text("7")
            raise KeyboardInterrupt
        return float(checkpoint.read_text()) if checkpoint.exists() else x

    with pytest.raises(KeyboardInterrupt):
        train.optimize(3, name="a", policy="random")
    _, lost, again, _ = train.optimize(3, name="a", policy="random").trials
    assert (lost.state, again.params, again.value) == ("lost", lost.params, 7)


def test_a_timeout_and_the_end_of_a_grid_end_the_run():
    assert 1 <= len(tune(x=Float(0, 1))(lambda x: time.sleep(0.2) or x).optimize(None, timeout=1, **QUICK).trials) <= 6
    study = tune(n=Int(1, 4))(lambda n: n).optimize(50, storage="sqlite://", policy="grid")
    assert sorted(trial.value for trial in study.trials) == [1, 2, 3, 4]


def test_a_sweep_never_meets_dynamos_recompile_limit():
    graphs = []

    def shifted(x, name):
        return x + len(name)

    @tune(n=Int(1, 12))
    def train(n):
        return torch.compile(shifted, backend=lambda graph, _: graphs.append(n) or graph)(torch.ones(()), "x" * n)

    train.optimize(12, storage="sqlite://", policy="grid")
    assert len(graphs) == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed": {"x": 1}}, "'x' is both tuned and fixed"),
        ({"fixed": {"epoch": 1}}, "unexpected keyword argument 'epoch'"),
        ({"goal": "min"}, "'minimize', 'maximize' or a dictionary"),
        ({"trials": None}, "None beside a timeout"),
        ({"workers": 0}, "`workers` is from 1"),
        ({"workers": 2, "storage": "sqlite://"}, "cannot share a storage in memory"),
        ({"ranks": False}, "'together' or 'independent'"),
        ({"heartbeat": 0}, "positive number of seconds"),
        ({"heartbeat": math.inf}, "positive number of seconds"),
        ({"seed": -1}, "The seed is an integer, 0 or more"),
        ({"priors": "earlier"}, r"write \['earlier'\]"),
        ({"storage": Path("a.db")}, "write 'sqlite:///a.db'"),
        ({"name": ""}, "printable text"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        descend.optimize(**settings)


def test_the_tuner_starts_without_torch():
    program = "import sys, torchkiln.tuning as t; t.tune(x=t.Float(0, 1))(lambda x: x).optimize(8)"
    subprocess.run([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules"], check=True)
