"""KilnSampler, in Optuna's own studies."""

import math
import pickle
import statistics

import optuna
import pytest
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState, create_trial

from torchkiln.tuning import State
from torchkiln.tuning.optuna import KilnSampler
from torchkiln.tuning.optuna.conditions import infer_conditions
from torchkiln.tuning.optuna.trials import to_records
from torchkiln.tuning.parameters import Choice, Int
from torchkiln.tuning.policies import GPBandit

optuna.logging.set_verbosity(optuna.logging.ERROR)


def search(objective, trials, sampler=None, **settings):
    study = optuna.create_study(sampler=sampler or KilnSampler(seed=0), **settings)
    study.optimize(objective, trials, catch=ArithmeticError)
    return study


def bowl(trial):
    return (trial.suggest_float("x", -5, 5) - 2) ** 2 + (trial.suggest_float("y", -5, 5) + 1) ** 2


@pytest.fixture
def asked(monkeypatch):
    """The spec and the records of each call of the policy."""
    calls, suggest = [], GPBandit.suggest
    monkeypatch.setattr(GPBandit, "suggest", lambda self, *args: calls.append(args[:2]) or suggest(self, *args))
    return calls


def test_every_kind_of_distribution_with_one_decision_a_trial(asked):
    def objective(trial):
        rate, width = trial.suggest_float("rate", 1e-6, 1, log=True), trial.suggest_int("width", 1, 1024, log=True)
        share, batch = trial.suggest_float("share", 0.1, 0.9, step=0.1), trial.suggest_int("batch", 8, 64, step=8)
        kind, _ = trial.suggest_categorical("kind", [None, math.nan, "a"]), trial.suggest_int("one", 3, 3)
        misses = math.log10(rate) + 4, math.log2(width / 64) / 2, 4 * (share - 0.3), (batch - 48) / 16, kind is not None
        return -sum(each**2 for each in misses)

    study = search(objective, 30, direction="maximize")
    assert study.best_value > -0.1
    assert [study.best_params[name] for name in ("share", "batch", "kind")] == [0.3, 48, None]
    assert len(asked) == 5 + 29  # The first trial finds the space out, a parameter at a time.


def test_a_seed_repeats_the_search_through_pickling_and_a_database():
    whole = search(bowl, 8)
    half = pickle.loads(pickle.dumps(search(bowl, 5)))
    half.optimize(bowl, 3)
    search(bowl, 5, storage="sqlite:///optuna.db", study_name="s")
    stored = search(bowl, 3, storage="sqlite:///optuna.db", study_name="s", load_if_exists=True)
    params = [
        [trial.params for trial in study.trials] for study in (whole, half, stored, search(bowl, 8, KilnSampler(1)))
    ]
    assert params[0] == params[1] == params[2] != params[3]
    with pytest.raises(ValueError, match="seed"):
        KilnSampler(-1)


def test_branches_are_found_out_and_modelled(asked):
    def objective(trial):
        if trial.suggest_categorical("model", ["tree", "network"]) == "tree":
            return 1 + trial.suggest_float("depth", 0, 1)
        layers = trial.suggest_int("layers", 1, 3)
        return abs(layers - 2) / 2 + sum((trial.suggest_float(f"width{n}", 0, 1) - 0.7) ** 2 for n in range(layers))

    assert search(objective, 30).best_value < 1e-3
    conditions = {name: each.conditions for name, each in asked[-1][0].space.items()}
    assert (conditions["depth"], conditions["layers"]) == ({"model": (0,)}, {"model": (1,)})
    assert conditions["width1"] == {"layers": (2, 3)}


def test_conditions_are_few_and_none_are_made_up():
    parents = {"noise": Int(0, 9), "a": Choice(0, 1), "b": Choice(0, 1)}
    points = [{"noise": n % 3, "a": n % 2, "b": n // 2 % 2} for n in range(12)]

    def infer(has):
        return infer_conditions(parents, [p for p in points if has(p)], [p for p in points if not has(p)])

    assert infer(lambda p: p["a"] and not p["b"]) == {"a": [1], "b": [0]}
    assert infer(lambda p: p["noise"] > 0) == {"noise": list(range(1, 10))}
    assert infer(lambda p: p["a"] != p["b"]) is None


def test_a_branch_on_a_float_and_a_range_that_depends_on_one():
    def branching(trial):
        x = trial.suggest_float("x", 0, 1)
        return (x - 0.7) ** 2 + ((trial.suggest_float("y", 0, 1) - 0.2) ** 2 if x > 0.45 else 0.3)

    def nested(trial):
        low = trial.suggest_float("low", 0, 1)
        return (low - 0.3) ** 2 + (trial.suggest_float("high", low, low + 1) - 1.1) ** 2

    assert search(branching, 22).best_value < 1e-3
    study = search(nested, 18)
    assert study.best_value < 1e-3
    assert all(0 <= trial.params["high"] - trial.params["low"] <= 1 for trial in study.trials)


def test_the_objective_may_change_in_the_middle_of_a_study():
    study = search(bowl, 8)
    study.optimize(lambda trial: (trial.suggest_float("x", 6, 9) - 7) ** 2 + trial.suggest_int("new", 0, 9), 12)
    later = study.trials[8:]
    assert all(6 <= trial.params["x"] <= 9 for trial in later) and min(trial.value for trial in later) < 0.05


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_the_rest_is_chosen_to_suit_what_is_fixed():
    def valley(trial):
        x, y = trial.suggest_float("x", -1, 1), trial.suggest_float("y", -1, 1)
        return (x - y) ** 2 + y**2 / 10

    study = search(valley, 20, optuna.samplers.RandomSampler(0))
    study.sampler = KilnSampler(0)
    study.optimize(valley, 2)
    study.enqueue_trial({"y": 0.15})
    study.optimize(valley, 1)
    study.sampler = optuna.samplers.PartialFixedSampler({"y": -0.5}, KilnSampler(0))
    study.optimize(valley, 6)
    assert study.trials[22].params["y"] == 0.15
    assert min(abs(trial.params["x"] + 0.5) for trial in study.trials[23:]) < 0.05


def test_several_objectives():
    def objective(trial):
        x, waste = trial.suggest_float("x", 0, 1), (trial.suggest_float("y", 0, 1) - 0.8) ** 2
        return x + 4 * waste, x - 4 * waste

    study = search(objective, 22, directions=["minimize", "maximize"])
    assert statistics.median(abs(trial.params["y"] - 0.8) for trial in study.trials[12:]) < 0.1


@pytest.mark.parametrize("by_function", [True, False])
def test_constraints(by_function):
    def objective(trial):
        value = bowl(trial)
        if not by_function:
            trial.set_constraint("x", trial.params["x"] - 1)
        return value

    sampler = KilnSampler(0, constraints_func=(lambda trial: [trial.params["x"] - 1]) if by_function else None)
    best = search(objective, 18, sampler).best_trial
    assert best.params["x"] <= 1 and best.value < 1.1


def test_pruned_trials_of_all_brackets_are_learnt_from(asked):
    def objective(trial):
        value = bowl(trial)
        for step in range(9):
            trial.report(value + 1 / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value + 1 / 9

    study = search(objective, 20, pruner=optuna.pruners.HyperbandPruner(1, 9), study_name="s")
    records, pruned = asked[-1][1], [each for each in study.trials[:19] if each.state == TrialState.PRUNED]
    assert len(records) == 19 and pruned and study.best_value < 0.2
    assert [each.curve for each in records if each.state is State.STOPPED] == [t.intermediate_values for t in pruned]


def test_how_trials_end_and_curves_on_another_scale_than_values():
    endings = [
        ("COMPLETE", 10, {0: 3, 1: 1}),
        ("COMPLETE", 20, {0: 4, 1: 2}),
        ("PRUNED", None, {0: 5}),
        ("PRUNED", None, {0: 5, 1: math.nan}),
        ("PRUNED", None, {}),
        ("COMPLETE", math.inf, {}),
        ("FAIL", None, {}),
        ("RUNNING", None, {}),
    ]
    study, space = optuna.create_study(), {"params": {"x": 0}, "distributions": {"x": FloatDistribution(0, 1)}}
    study.add_trials(create_trial(state=TrialState[s], value=v, intermediate_values=c, **space) for s, v, c in endings)
    records = to_records(study.trials, dict.fromkeys(range(8), space["params"]), "minimize")
    assert [each.state for each in records] == [*["completed"] * 2, "stopped", *["infeasible"] * 3, "failed", "running"]
    assert [each.value for each in records[:3]] == [10, 20, 50]


def test_a_region_that_fails_is_avoided():
    study = search(bowl, 0)
    study.optimize(lambda trial: math.nan if (value := bowl(trial)) and trial.params["y"] > 0 else value, 22)
    assert study.best_value < 0.05 and sum(each.state == TrialState.FAIL for each in study.trials[10:]) <= 3


def test_trials_that_run_at_once_differ():
    study = optuna.create_study(sampler=KilnSampler(0))
    study.optimize(bowl, 12, n_jobs=4)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 12

    def cell(trial):
        return trial.suggest_int("row", 0, 2) + trial.suggest_int("column", 0, 2)

    study = search(cell, 1)
    running = [study.ask() for _ in range(8)]
    for trial in running:  # Each has asked for only one parameter when the next chooses.
        trial.suggest_int("row", 0, 2)
    for trial in running:
        cell(trial)
    assert len({tuple(trial.params.values()) for trial in study.trials}) == 9
