"""Budgets in steps, pausing, and Hyperband."""

import math
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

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
from torchkiln.tuning.policies.curves import Curves
from torchkiln.tuning.policies.gp.curves import CurveModel
from torchkiln.tuning.policies.history import History
from torchkiln.tuning.resumption import loads_checkpoints
from torchkiln.tuning.space import Space
from torchkiln.tuning.stopping import FreezeThaw, Hyperband
from torchkiln.tuning.storage.store import Claim
from torchkiln.tuning.workers.loop import Worker
from torchkiln.tuning.workers.turns import Task, Turns

EPOCHS = 9
QUIET = {"name": "s", "seed": 0, "progress": False}
SPACE = {"x": Float(0, 1), "y": Float(0, 1)}


def loss(x, y, epoch):
    return (x - 0.3) ** 2 + (y - 0.8) ** 2 + 1 / (epoch + 1)


def curve(x, y):
    return (loss(x, y, epoch) for epoch in range(EPOCHS))


def states(study):
    return Counter(map(str, (each.state for each in study.trials)))


@pytest.mark.parametrize("stopping", [None, "hyperband", "median", "none"])
def test_steps_are_the_studys_total_over_all_runs(stopping):
    epochs = []

    @tune(**SPACE)
    def train(x, y):
        for value in curve(x, y):
            epochs.append(value)
            yield value

    for steps in 40, 40, 70:
        study = train.optimize(None, steps=steps, stopping=stopping, **QUIET)
        assert len(epochs) == sum(each.reports for each in study.trials) <= steps < len(epochs) + EPOCHS
    assert not states(study)["running"] and list(study.best.curve.values()) == list(curve(**study.best.params))


def test_freeze_thaw_tries_more_and_finds_better_than_whole_runs():
    @tune(**SPACE, u=Float(0, 1), v=Float(0, 1))
    def train(x, y, u, v):
        return (first + second for first, second in zip(curve(x, y), curve(u, v)))

    ours, whole = (
        train.optimize(None, steps=63, stopping=rule, storage="sqlite://", **QUIET) for rule in (None, "none")
    )
    assert len(ours.trials) > 1.5 * len(whole.trials) and ours.best.value < whole.best.value
    assert states(ours)["paused"] and states(whole) == {"completed": 7}


def test_generators_are_resumed_where_they_were_and_few_stay_alive():
    alive, most, order = set(), [], []

    @tune(**SPACE)
    def train(x, y):
        alive.add(number := current_trial().number)
        try:
            for value in curve(x, y):
                order.append(current_trial().number)
                assert order[-1] == number
                most.append(len(alive))
                yield value
        finally:
            alive.remove(number)

    study = train.optimize(None, steps=60, stopping=FreezeThaw(alive=3), **QUIET)
    assert max(most) == 4 and not alive and order != sorted(order) and not states(study)["failed"]


def test_a_paused_trial_keeps_its_modes_and_random_streams_to_itself():
    def draws():
        return [random.random(), np.random.random(), torch.rand(1).item()]

    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)

    seen = {}

    @tune(**SPACE)
    def train(x, y):
        seed(number := current_trial().number)
        for value in curve(x, y):
            assert torch.is_grad_enabled() and not (
                torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
            )
            seen.setdefault(number, []).append(draws())
            with torch.inference_mode() if number % 2 else torch.no_grad(), torch.autocast("cpu"):
                yield value
                assert torch.is_autocast_enabled("cpu") and not torch.is_grad_enabled()
                assert torch.is_inference_mode_enabled() == bool(number % 2)

    assert not states(train.optimize(None, steps=40, **QUIET))["failed"]
    assert torch.is_grad_enabled() and not (torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"))
    for number, own in seen.items():
        seed(number)
        assert own == [draws() for _ in own]


@pytest.mark.slow
def test_a_function_that_reports_goes_on_from_its_checkpoint():
    runs = Counter()

    @tune(**SPACE)
    def train(x, y):
        checkpoint = current_trial().directory / "epoch"
        for epoch in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, EPOCHS):
            runs[x, y, epoch] += 1
            checkpoint.write_text(str(epoch + 1))
            report(loss(x, y, epoch))

    study = train.optimize(None, steps=50, **QUIET)
    assert set(runs.values()) == {1} and any("went on as trial" in (each.note or "") for each in study.trials)
    assert all(each.curve[step] == loss(**each.params, epoch=step) for each in study.trials for step in each.curve)
    assert len(study.best.curve) == EPOCHS


def test_a_count_of_trials_ends_with_none_paused():
    study = tune(**SPACE)(curve).optimize(12, stopping="freeze-thaw", **QUIET)
    counts = states(study)
    assert counts["completed"] + counts["stopped"] == 12 and counts["stopped"] > 3 and counts["completed"]


def test_a_function_without_reports_spends_a_step_a_trial():
    assert len(tune(**SPACE)(lambda x, y: x).optimize(None, steps=6, **QUIET).trials) == 6


def test_a_trial_that_runs_out_of_memory_beside_paused_ones_runs_again_without_them():
    alive = set()

    @tune(**SPACE)
    def train(x, y):
        if len(alive) >= 2:
            raise MemoryError
        alive.add((x, y))
        try:
            yield from curve(x, y)
        finally:
            alive.remove((x, y))

    study = train.optimize(None, steps=30, **QUIET)
    assert not states(study)["infeasible"] and any("out of memory beside" in (each.note or "") for each in study.trials)


@pytest.mark.slow
def test_killing_a_worker_loses_no_reported_step():
    @tune(**SPACE)
    def train(x, y):
        number = current_trial().number
        for epoch, value in enumerate(curve(x, y)):
            yield value
            Path(f"reported-{number}-{epoch}").touch()
            if number > 5 and not Path("killed").exists():
                Path("killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)

    study = train.optimize(None, steps=70, workers=2, heartbeat=0.2, **QUIET)
    stored = {f"reported-{each.number}-{step}" for each in study.trials for step in each.curve}
    assert Path("killed").exists() and {path.name for path in Path().glob("reported-*")} <= stored
    assert len(study.best.curve) == EPOCHS and 70 - EPOCHS < sum(each.reports for each in study.trials) <= 71


def test_runs_of_different_lengths_complete():
    train = tune(x=Float(0, 1), epochs=Int(1, 12))(lambda x, epochs: (loss(x, 0, each) for each in range(epochs)))
    best = train.optimize(None, steps=80, **QUIET).best
    assert len(best.curve) == best.params["epochs"] > 4


def test_hyperband_stops_at_its_rungs_and_spares_some_brackets():
    study = tune(**SPACE)(curve).optimize(30, stopping="hyperband", policy="random", **QUIET)
    lengths = Counter(len(each.curve) for each in study.trials)
    assert set(lengths) == {1, 3, EPOCHS} and lengths[1] > 5
    assert study.best.value == min(loss(**each.params, epoch=EPOCHS - 1) for each in study.trials)
    assert max(each.value for each in study.trials if each.is_complete) > np.median(
        [each.value for each in study.trials if len(each.curve) == EPOCHS]
    )


def test_the_policy_takes_a_stopped_trial_for_what_it_would_have_reached():
    spec, trials = StudySpec(Space(SPACE)), []
    for number, (x, y) in enumerate(np.random.default_rng(0).random((30, 2)).tolist()):
        values = list(curve(x, y))[: 2 if number % 3 else EPOCHS]
        state = State.STOPPED if number % 3 else State.COMPLETED
        trials.append(TrialRecord(number, state, {"x": x, "y": y}, values[-1], dict(enumerate(values))))
    (history := History(spec, trials)).predict_finals(spec, trials)
    errors = history.losses[:, 0] - [loss(**each.params, epoch=EPOCHS - 1) for each in trials]
    assert np.median(abs(errors[errors != 0])) < 0.05  # Their last values are 0.39 too high.


def test_for_those_who_ask_and_tell_freeze_thaw_stops_the_hopeless():
    study = Study("s", SPACE, storage="sqlite://", stopping="freeze-thaw", policy="random", seed=0)
    for _ in range(10):
        trial = study.suggest()
        for value in curve(**trial.params):
            trial.report(value)
            if trial.should_stop():
                break
        trial.complete()
    assert states(study)["stopped"] > 2
    assert study.best.value == min(loss(**each.params, epoch=EPOCHS - 1) for each in study.trials)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda train: train.optimize(None, steps=-1), "count of reports"),
        (
            lambda train: train.optimize(goal={"a": "minimize", "b": "minimize"}, stopping="freeze-thaw"),
            "one objective",
        ),
        (lambda train: FreezeThaw(alive=-1), "count of generators"),
        (lambda train: Hyperband(reduction=1), "at least 2"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(ValueError, match=cause):
        make(tune(**SPACE)(curve))


@pytest.mark.parametrize("stopping", ["freeze-thaw", "none"])
def test_a_worker_with_a_handle_ends_when_the_grid_does(stopping):
    study = Study("s", {"x": Int(0, 2), "y": Int(0, 1)}, policy="grid", stopping=stopping)
    Worker(study, Task(curve, {}, 50, None, 0), handle="ranks").run()
    assert len(study.trials) == 6 and set(states(study)) <= {"completed", "stopped"}


@pytest.mark.parametrize("comes", ["with training", "at the end", "at once"])
def test_a_constraint_is_judged_by_where_its_metric_ends(comes):
    @tune(**SPACE)
    def train(x, y):
        for epoch, value in enumerate(curve(x, y), 1):
            so_far = {"with training": {"score": x * epoch / EPOCHS}, "at once": {"score": x}}
            yield {"value": value, **so_far.get(comes, {})}
        current_trial().metrics["score"] = x

    best = train.optimize(steps=100, constraints={"score": (0.6, None)}, storage="sqlite://", **QUIET).best
    assert best.params["x"] >= 0.6 and best.value < loss(0.6, 0.8, EPOCHS - 1) + 0.08


def test_a_paused_generator_is_closed_inside_its_trial_and_may_fail_there(caplog):
    @tune(**SPACE)
    def train(x, y):
        try:
            yield from curve(x, y)
        except GeneratorExit:
            current_trial().attrs["closed"] = current_trial().number
            raise OSError("disk full") from None

    study = train.optimize(steps=40, stopping=FreezeThaw(alive=1), **QUIET)
    paused = [each for each in study.trials if each.state == "paused"]
    assert paused and all(each.attrs["closed"] == each.number for each in paused)
    assert study.mirror.steps > 40 - EPOCHS and "disk full" in caplog.text


def test_equal_values_are_not_taken_for_repeated_steps_after_a_pause():
    values = [5, 3, 2, 3, 1, 0.5, 2, 0.2, 0.1]

    @tune(**SPACE)
    def train(x, y):
        checkpoint = current_trial().directory / "epoch"
        for epoch in range(int(checkpoint.read_text()) if checkpoint.exists() else 0, EPOCHS):
            checkpoint.write_text(str(epoch + 1))
            report(last := values[epoch] + loss(x, y, 0))
        return last

    study = train.optimize(steps=120, **QUIET)
    assert not states(study)["failed"] and any(0 < each.reports <= len(each.curve) - 3 for each in study.trials)
    for each in study.trials:
        assert each.curve == {step: values[step] + loss(**each.params, epoch=0) for step in range(len(each.curve))}


def test_files_that_nothing_loads_are_no_checkpoints():
    earlier = TrialRecord(0, State.LOST, {}, 2, {0: 3, 1: 2}, reports=2)
    again = TrialRecord(1, State.PAUSED, {}, 1, {0: 3, 1: 2, 2: 1}, first_attempt=0, reports=3)
    assert loads_checkpoints([earlier]) and loads_checkpoints([earlier, replace(again, reports=1)])
    assert not loads_checkpoints([earlier, again])


def test_workers_leave_the_last_steps_to_the_one_run_that_can_end():
    train = tune(**SPACE)(lambda x, y: (time.sleep(0.01) or loss(x, y, epoch) for epoch in range(50)))
    with ThreadPoolExecutor(2) as pool:
        assert len(train.optimize(steps=100, workers=2, executor=pool, **QUIET).best.curve) == 50


def test_paused_trials_do_not_hide_failures_at_the_end():
    @tune(**SPACE)
    def train(x, y):
        yield from curve(x, y)
        raise OSError("disk full")

    with pytest.raises(TrialsFailed, match="disk full"):
        train.optimize(steps=300, policy="random", **QUIET)
    assert Study.load("s").mirror.steps < 100


def test_steps_lift_the_default_count_of_trials():
    assert len(tune(**SPACE)(lambda x, y: x).optimize(steps=60, policy="random", **QUIET).trials) == 60


def test_a_dead_workers_trial_runs_again_though_no_new_one_may_start():
    Study("s", SPACE).store.claim("s", Claim(params={"x": 0.9, "y": 0.1}, lease=0.01))
    time.sleep(0.05)
    study = tune(**SPACE)(curve).optimize(1, steps=30, timeout=10, **QUIET)
    assert [(each.state, each.first_attempt) for each in study.trials] == [("lost", None), ("completed", 0)]


def test_first_steps_say_nothing_of_a_parameter_that_shows_late():
    """Twelve first steps vary y, to no effect. Only the whole runs could show one, and those all had y = 0.1."""
    points = np.vstack([np.random.default_rng(0).random((12, 2)), [[0.2, 0.1], [0.3, 0.1], [0.5, 0.1]]])
    curves = [np.array(list(curve(x, 0.8)))[: 1 if n < 12 else EPOCHS] for n, (x, _) in enumerate(points)]
    model = CurveModel(Space(SPACE), points, curves, np.full(len(points), EPOCHS))
    _, doubts = model.against(np.array([[0.3, 0.9], [0.3, 0.1]]), np.full(2, -1), (points[[13]], np.array([13])))
    assert doubts[0] > 1.5 * doubts[1]


@pytest.mark.parametrize("seed", range(4))
def test_the_opening_ties_no_choice_to_a_range(seed):
    space = {name: Float(0, 1) for name in "abcde"} | {"schedule": Choice("constant", "cosine")}
    study = tune(**space)(lambda a, **_: (a for _ in range(50))).optimize(
        steps=2000, trials=11, **QUIET | {"seed": seed}
    )
    points = np.array([study.spec.space.to_unit(each.params) for each in study.trials])
    assert abs(np.corrcoef(points.T)[-1, :-1]).max() < 0.7


def test_of_two_trials_abreast_the_same_one_gets_the_last_steps():
    study = Study("s", SPACE, stopping="hyperband")
    trials, turns = [study.suggest(), study.suggest()], Turns(study, Task(curve, {}, None, None, 0, steps=40), None, ())
    waits = []
    for step in range(12):
        for trial in reversed(trials):
            trial.report(1.0, step)
            study.mirror.refresh()
            waits.append(turns._must_leave_steps_to_another(trial.record))
    assert waits[-4:] == [True, False] * 2


@pytest.mark.parametrize("seed", [0, 7])
def test_one_whole_run_is_enough_to_learn_how_long_a_run_is(seed):
    lengths = []

    def note(study, trial):
        if trial.is_complete:
            lengths.extend(len(each.curve) for each in study.trials if each.number != trial.number)
            study.stop()

    train = tune(**SPACE)(lambda x, y: (loss(x, y, epoch) for epoch in range(27)))
    train.optimize(steps=540, callbacks=[note], **QUIET | {"seed": seed})
    assert max(lengths) < 27


@pytest.mark.slow
@pytest.mark.parametrize(("stopping", "heartbeat"), [("freeze-thaw", 10), ("hyperband", 10), ("hyperband", None)])
def test_the_steps_of_two_runs_end_one_however_many_workers_share_them(stopping, heartbeat):
    train = tune(**SPACE)(lambda x, y: (time.sleep(0.01) or loss(x, y, each) for each in range(50)))
    with ThreadPoolExecutor(5) as pool:
        study = train.optimize(steps=100, workers=5, executor=pool, stopping=stopping, heartbeat=heartbeat, **QUIET)
    assert len(study.best.curve) == 50


def test_more_steps_do_not_replace_a_best_step_with_a_start_that_cannot_catch_up():
    train = tune(**SPACE)(curve)
    values = [train.optimize(1, steps=steps, value="best", **QUIET).best.value for steps in (5, 7, 20)]
    assert values == [loss(0.5, 0.5, epoch) for epoch in (4, 4, EPOCHS - 1)]


def test_a_trial_that_diverges_right_after_its_checkpoint_keeps_its_best_step():
    @tune(**SPACE)
    def train(x, y):
        if (checkpoint := current_trial().directory / "checkpoint").exists():
            yield math.nan
        checkpoint.touch()
        yield from (1, 0.5, 0.4)

    assert [train.optimize(1, steps=steps, value="best", **QUIET).best.value for steps in (2, 9)] == [0.5, 0.5]


def test_a_diverged_trial_does_not_say_how_long_a_run_is():
    train = tune(**SPACE)(lambda x, y: (each for each in ([1, math.nan] if current_trial().number else curve(x, y))))
    study = train.optimize(3, value="best", **QUIET)
    assert states(study) == {"completed": 3} and study.trials[1].note == "Its value was nan."
    assert Curves(study.spec, study.trials).usual_length == EPOCHS


def test_after_the_timeout_one_more_trial_finishes_at_most():
    train = tune(**SPACE)(curve)
    settings = {"constraints": {"misspelt": (None, 1)}, **QUIET}
    before = states(train.optimize(steps=30, **settings))
    after = states(train.optimize(steps=5000, timeout=0, **settings))
    assert before["paused"] > 1 and after["completed"] <= before["completed"] + 1


def test_a_study_of_paused_trials_refuses_another_function():
    tune(**SPACE)(curve).optimize(steps=1, **QUIET)
    with pytest.raises(ValueError, match=r"tunes curve\(\)"):
        tune(**SPACE)(lambda x, y: x).optimize(steps=50, **QUIET)


def test_what_one_user_of_the_curve_model_expects_does_not_reach_the_next():
    study = tune(**SPACE)(curve).optimize(steps=20, **QUIET)
    query = np.array([[0.9, 0.1]]), np.array([-1]), (np.array([[0.5, 0.5]]), np.array([0]))
    first = Curves(study.spec, study.trials).model()
    before = first.against(*query)[1]
    first.expect(query[0][0])
    assert first.against(*query)[1] < before == Curves(study.spec, study.trials).model().against(*query)[1]
