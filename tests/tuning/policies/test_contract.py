"""What every policy must cope with."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.tuning.policies.studies import best, cube, record, run, vector
from torchkiln.tuning import Choice, Discrete, Float, Int, Policy, State, StudySpec, TrialRecord
from torchkiln.tuning.policies import POLICIES, Annealing, Evolution, GridSearch, make_policy
from torchkiln.tuning.space import Space

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

MIXED = Space(
    {
        "lr": Float(1e-5, 1e-1, log=True),
        "width": Int(8, 4096, log=True),
        "batch": Discrete(16, 32, 64),
        "optimizer": Choice("sgd", "adam", None),
        "momentum": Float(0, 1).when(optimizer="sgd"),
        "nesterov": Choice(True, False).when(optimizer="sgd"),
        "restarts": Int(0, 3).when(nesterov=True),
        "constant": Float(2, 2),
    }
)
SMALL = Space({"depth": Int(1, 3), "kind": Choice("a", "b", "c").when(depth=[2, 3]), "only": Choice("one")})


@pytest.fixture(params=POLICIES)
def policy(request):
    return GridSearch(resolution=4) if request.param == "grid" else make_policy(request.param)


def key(params):
    return json.dumps(params, sort_keys=True)


def draws(space, count):
    return [space.from_unit(row) for row in np.random.default_rng(1).random((count, len(space))).tolist()]


def check(policy, spec, trials, count=3):
    suggestions = policy.suggest(spec, trials, count, np.random.default_rng(0))
    assert [key(spec.space.admit(params)) for params in suggestions] == list(map(key, suggestions))
    assert len(set(map(key, suggestions)) - {key(trial.params) for trial in trials}) == count
    return suggestions


def test_a_first_batch_is_valid_and_distinct(policy):
    check(policy, StudySpec(MIXED), [], 20)


def test_trials_in_every_state(policy):
    states = [State.COMPLETED] * 6 + list(State)
    trials = [
        TrialRecord(number, state, params, None if state == State.INFEASIBLE else params["lr"])
        for number, (params, state) in enumerate(zip(draws(MIXED, 24), states * 2))
    ]
    assert check(policy, StudySpec(MIXED), trials) == check(policy, StudySpec(MIXED), trials)


@pytest.mark.parametrize("state", [State.RUNNING, State.INFEASIBLE, State.FAILED, State.LOST])
def test_no_results_yet(policy, state):
    trials = []
    for number in range(8):
        trials.append(TrialRecord(number, state, check(policy, StudySpec(MIXED), trials, 1)[0]))


@pytest.mark.parametrize(
    "values", [[3.0], [1.7e308, -1.7e308, 0.0], [1e-320, 0.0], [0.1, 0.2, 0.3, 1e300], [1e9, 1e9 + 1e-6]], ids=str
)
def test_awkward_values(policy, values):
    trials = [record(number, params, values[number % len(values)]) for number, params in enumerate(draws(MIXED, 12))]
    check(policy, StudySpec(MIXED), trials)


def test_repeats_that_disagree(policy):
    trials = [record(number, params, float(number)) for number, params in enumerate(draws(MIXED, 2) * 6)]
    check(policy, StudySpec(MIXED), trials)


@pytest.mark.parametrize("highest", [2, 1e12])
def test_trials_from_an_earlier_space(policy, highest):
    old = Space({"x": Float(-1, highest), "kind": Choice("a", "gone"), "dropped": Int(0, 9)})
    new = Space({"x": Float(0.1, 1, log=True), "kind": Choice("a", "new"), "added": Int(0, 9)})
    check(
        policy, StudySpec(new), [record(number, params, -params["x"]) for number, params in enumerate(draws(old, 16))]
    )


def test_several_objectives(policy):
    spec = StudySpec(MIXED, {"loss": "minimize", "speed": "maximize"})
    trials = [record(n, each, {"loss": each["lr"], "speed": each["batch"]}) for n, each in enumerate(draws(MIXED, 12))]
    check(policy, spec, trials)


@pytest.mark.parametrize("batch", [1, 7])
def test_a_finite_space_is_used_up_before_any_repeat(policy, batch):
    trials = run(policy, StudySpec(SMALL), lambda params: float(params["depth"]), 7, batch=batch)
    assert len({key(trial.params) for trial in trials}) == 7
    more = policy.suggest(StudySpec(SMALL), trials, 2, np.random.default_rng(0))
    assert len(more) == (0 if isinstance(policy, GridSearch) else 2)


def test_the_last_point_of_a_large_space_is_found(policy):
    spec = StudySpec(Space({"n": Int(1, 500, log=True)}))
    trials = [record(n, {"n": n}, float(n)) for n in range(1, 501) if n != 444]
    assert check(policy, spec, trials, 1) == [{"n": 444}]


def test_a_space_of_one_point(policy):
    spec = StudySpec(Space({"x": Float(1, 1)}))
    assert check(policy, spec, [], 1) == [{"x": 1.0}]


@pytest.mark.parametrize("name", ["annealing", "evolution"])
def test_mutation_beats_random_search(name):
    def bests(policy):
        return [best(run(policy, cube(6), lambda p: ((vector(p) - 0.3) ** 2).sum(), 100, seed)) for seed in range(3)]

    assert np.mean(bests(name)) < np.mean(bests("random")) / 3


def test_quasirandom_points_are_evenly_spread_whoever_asks():
    policy, trials = make_policy("quasirandom"), []
    for number in range(16):
        trials.append(record(number, policy.suggest(cube(2), trials, 1, np.random.default_rng(number))[0], 0.0))
    assert sorted(int(trial.params["x1"] * 16) for trial in trials) == list(range(16))


def test_a_grid_needs_a_resolution_for_floats():
    with pytest.raises(ValueError, match=r"'x0'.*resolution"):
        make_policy("grid").suggest(cube(1), [], 1, np.random.default_rng(0))
    assert GridSearch(3).suggest(cube(1), [], 9, np.random.default_rng(0)) == [{"x0": 0}, {"x0": 0.5}, {"x0": 1}]


def test_making_policies():
    own = Policy()
    assert make_policy(own) is own
    assert isinstance(make_policy(None), POLICIES["gp"])
    with pytest.raises(ValueError, match=r"'tpe'.*gp, random, quasirandom, grid, annealing, evolution"):
        make_policy("tpe")
    with pytest.raises(TypeError, match="instance"):
        make_policy(Policy)
    for unable in ("random", own):
        with pytest.raises(ValueError, match="priors"):
            make_policy(unable, [(cube(1), [])])


@pytest.mark.parametrize("make", [lambda: GridSearch(1), lambda: Annealing(0), lambda: Evolution(3, 4)])
def test_wrong_settings(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_importing_leaves_scipy_and_torch_alone():
    code = "import sys, torchkiln.tuning.importance; print(sorted({'scipy', 'torch'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
