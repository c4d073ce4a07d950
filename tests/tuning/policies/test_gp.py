"""The default policy finds optima, and its mathematics is right."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize

from tests.tuning.policies.studies import best, cube, record, run, vector
from torchkiln.tuning import Choice, Discrete, Float, Int, State, StudySpec, TrialRecord
from torchkiln.tuning.importance import importances
from torchkiln.tuning.policies import make_policy
from torchkiln.tuning.policies.gp.acquisition import Lattice, log_expected_improvement
from torchkiln.tuning.policies.gp.kernel import Encoder
from torchkiln.tuning.policies.gp.process import Evidence, belief
from torchkiln.tuning.policies.gp.warp import Warp
from torchkiln.tuning.space import Space

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

MIXED = Space(
    {
        "lr": Float(1e-5, 1, log=True),
        "width": Int(1, 512, log=True),
        "batch": Discrete(16, 32, 64),
        "optimizer": Choice("adam", "sgd", "lion"),
        "momentum": Float(0, 1).when(optimizer="sgd"),
    }
)


def valley(centre):
    return lambda params: float(np.log1p(30 * (vector(params) - centre) ** 2).sum())


def test_it_starts_at_the_centre():
    assert run("gp", cube(2), valley(0), 1)[0].params == {"x0": 0.5, "x1": 0.5}


@pytest.mark.parametrize("seed", range(5))
def test_the_opening_tries_each_of_a_few_values_once(seed):
    space = Space({"x": Float(0, 1), "echo": Discrete(1, 2, 4, 8), "kind": Choice(*"abcd"), "depth": Int(1, 8)})
    opening = [each.params for each in run("gp", StudySpec(space, seed=seed), lambda params: params["x"], 4)]
    assert sorted(each["echo"] for each in opening) == [1, 2, 4, 8]
    assert sorted(each["kind"] for each in opening) == list("abcd")
    assert sorted((each["depth"] - 1) // 2 for each in opening) == [0, 1, 2, 3]


def test_the_opening_leaves_an_infeasible_end_of_a_short_logarithmic_range():
    spec = StudySpec(Space({"x": Float(0, 1), "depth": Int(1, 4, log=True)}))
    trials = run("gp", spec, lambda params: math.nan if params["depth"] == 1 else params["x"], 12)
    assert sum(each.has_result for each in trials) >= 8


def test_it_maximizes_branin_upside_down():
    def branin(params):
        x, y = 15 * params["x0"] - 5, 15 * params["x1"]
        return (y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x) + 10

    assert max(trial.value for trial in run("gp", cube(2, "maximize"), lambda p: -branin(p), 30)) > -0.42


def test_it_solves_a_rotated_bowl_in_batches():
    matrix = np.random.default_rng(0).normal(size=(4, 4))
    assert best(run("gp", cube(4), lambda params: ((matrix @ (vector(params) - 0.2)) ** 2).sum(), 40, batch=4)) < 1e-3


def test_a_mixed_and_conditional_space():
    def loss(params):
        rest = (params["momentum"] - 0.8) ** 2 if params["optimizer"] == "sgd" else 1
        return (math.log10(params["lr"]) + 3) ** 2 + math.log(params["width"] / 50) ** 2 + params["batch"] / 16 + rest

    assert best(run("gp", StudySpec(MIXED), loss, 40)) < 1.05


def test_noise_and_diverged_runs_do_not_mislead_it():
    rng, clean = np.random.default_rng(0), valley(0.35)
    trials = run("gp", cube(3), lambda p: 1e20 if p["x0"] > 0.6 else clean(p) + rng.normal(0, 0.1), 45)
    assert np.median([clean(trial.params) for trial in trials[-15:]]) < 0.4  # It is 3 for a random point.


@pytest.mark.slow
@pytest.mark.parametrize("edge", [0.38, 0.4], ids=["near", "on"])
def test_it_keeps_out_of_nan_beside_the_optimum(edge):
    def loss(params):
        x, y = params.values()
        return math.nan if x + y > 1.225 else (x + y - 0.825 - edge) ** 2 + 0.1 * (1.225 - x - y) + (x - y) ** 2

    trials = run("gp", cube(2), loss, 40)
    assert sum(not trial.has_result for trial in trials) < 0.3 * 40
    assert best(trials) < 0.01


def test_failures_by_chance_do_not_hold_it_back():
    rng, clean = np.random.default_rng(0), valley(0.8)
    assert best(run("gp", cube(2), lambda params: math.nan if rng.random() < 0.25 else clean(params), 40)) < 0.05


def test_a_running_trial_keeps_the_next_away():
    trials = run("random", cube(2), valley(0.3), 6)
    policy = make_policy("gp")
    [first] = policy.suggest(cube(2), trials, 1, np.random.default_rng(0))
    [second] = policy.suggest(cube(2), [*trials, TrialRecord(6, State.RUNNING, first)], 1, np.random.default_rng(0))
    assert np.linalg.norm(vector(first) - vector(second)) > 0.02


def test_it_spreads_along_the_pareto_front():
    spec = cube(3, {"cost": "minimize", "gain": "maximize"})

    def objectives(params):
        x, *rest = params.values()
        return {"cost": x**2 + 4 * sum((each - 0.25) ** 2 for each in rest), "gain": x}

    front = [trial.value for trial in spec.pareto(run("gp", spec, objectives, 40))]
    close = [value["gain"] for value in front if value["cost"] - value["gain"] ** 2 < 0.05]
    assert len(close) >= 10 and np.ptp(close) > 0.6


@pytest.mark.slow
def test_priors_help_when_related_and_do_little_harm_when_not():
    spec, centre = cube(4), np.array([0.2, 0.8, 0.15, 0.7])
    loss = valley(centre)
    related = (cube(4, "maximize"), run("gp", cube(4, "maximize"), lambda p: 7 - 100 * valley(centre + 0.02)(p), 40))
    unrelated = (spec, run("random", spec, valley(1 - centre), 20))
    foreign = (StudySpec(MIXED), run("random", StudySpec(MIXED), lambda params: params["lr"], 5))
    assert best(run("gp", spec, loss, 8, priors=[foreign, (spec, []), unrelated, related])) < 0.15
    assert best(run("gp", spec, loss, 8)) > 0.5
    assert best(run("gp", spec, loss, 40, priors=[unrelated])) < 0.15


def test_thousands_of_trials():
    loss, rng = valley(0.37), np.random.default_rng(0)
    points = make_policy("random").suggest(cube(4), [], 3000, rng)
    trials = [record(number, params, loss(params)) for number, params in enumerate(points)]
    assert min(map(loss, make_policy("gp").suggest(cube(4), trials, 3, rng))) < best(trials)


@pytest.mark.parametrize("is_warped", [False, True])
def test_the_gradient_of_the_evidence(is_warped):
    rng = np.random.default_rng(0)
    points, warp = Lattice(MIXED)(rng.random((15, 5))), Warp(rng.lognormal(size=15))
    encode, expected = Encoder(MIXED, points), belief(5, warp, is_warped)
    evidence = Evidence(encode(points, rng.normal(size=(15, 1))), encode.owners, warp, expected)
    free = expected.low < expected.high
    settings = expected.centre + 0.3 * free * rng.normal(size=len(free))
    differences = optimize.approx_fprime(settings, lambda moved: evidence(moved)[0], 1e-6)
    np.testing.assert_allclose(evidence(settings)[1][free], differences[free], rtol=1e-3, atol=1e-3)


def test_log_expected_improvement():
    for gain in (-12.0, -2.1, -1.9, 0.0, 5.0):
        exact, _ = integrate.quad(lambda y, gain=gain: y * np.exp(-((y - gain) ** 2) / 8), 0, 40, epsabs=0)
        found = log_expected_improvement(np.array(gain), np.array(2.0))
        assert found == pytest.approx(np.log(exact / np.sqrt(8 * np.pi)))
    assert (np.diff(log_expected_improvement(-np.logspace(0, 9), np.array(1.0))) < 0).all()


def test_the_lattice_agrees_with_the_space():
    points = np.vstack([np.random.default_rng(0).random((200, 5)), np.zeros(5), np.ones(5)])
    expected = np.array([MIXED.to_unit(MIXED.from_unit(point)) for point in points.tolist()], float)
    np.testing.assert_allclose(Lattice(MIXED)(points), expected, atol=1e-12)


def test_importances():
    spec = StudySpec(MIXED)
    trials = run("random", spec, lambda params: math.log10(params["lr"]) + 2 * (params["optimizer"] == "adam"), 40)
    shares = importances(spec, trials)
    assert list(shares)[:2] == ["lr", "optimizer"] and sum(shares.values()) == pytest.approx(1)
    assert shares["lr"] == pytest.approx((25 / 12) / (25 / 12 + 8 / 9), abs=0.08)
    assert importances(spec, []) == importances(spec, run("random", spec, lambda params: 1.0, 9)) == {}


def test_importances_of_several_objectives():
    spec = cube(3, {"a": "minimize", "b": "maximize", "flat": "minimize"})
    trials = run("random", spec, lambda params: {"a": params["x0"], "b": 1e6 * params["x2"], "flat": 0.0}, 20)
    assert importances(spec, trials) == pytest.approx({"x0": 0.5, "x1": 0, "x2": 0.5}, abs=0.01)
