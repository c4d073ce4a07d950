import json
import math
from collections import Counter

import numpy as np
import pytest

from torchkiln.tuning import Choice, Discrete, Float, Int, tune
from torchkiln.tuning.space import Space

SPACE = Space(
    {
        "nesterov": Choice(True, False).when(optimizer="sgd", depth=[2, 3]),
        "lr": Float(1e-5, 1e-1, log=True),
        "depth": Int(1, 4),
        "width": Int(8, 512, log=True),
        "batch": Discrete(128, 32, 64),
        "optimizer": Choice("sgd", "adam", None, (1, "a"), 1, True),
    }
)


def draws(count):
    rng = np.random.default_rng(0)
    return [SPACE.from_unit(row) for row in [np.zeros(6), np.ones(6), *rng.random((count, 6))]]


def test_draws_are_admitted_survive_the_unit_interval_and_obey_their_conditions():
    for params in draws(500):
        assert SPACE.admit(params) == params
        again = SPACE.from_unit([position or 0 for position in SPACE.to_unit(params)])
        assert again == {**params, "lr": pytest.approx(params["lr"])}
        assert type(again["optimizer"]) is type(params["optimizer"])
        assert ("nesterov" in params) == (params["optimizer"] == "sgd" and params["depth"] in (2, 3))


def test_bounds_are_as_likely_as_their_neighbours_and_log_scales_are_even():
    sample = draws(4000)
    assert all(850 < count < 1150 for count in Counter(params["depth"] for params in sample).values())
    assert np.median([params["lr"] for params in sample]) == pytest.approx(1e-3, rel=0.3)


def test_parents_come_first_and_in_the_order_of_the_conditions():
    """A seed would not repeat a study if the order followed the names' hashes."""
    parents = {name: Int(0, 1) for name in "abcdefgh"}
    assert list(Space({"child": Float(0, 1).when(**dict.fromkeys(parents, 1)), **parents})) == [*parents, "child"]


def test_a_space_survives_json():
    assert Space.from_json(json.loads(json.dumps(SPACE.to_json()))) == SPACE


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"x": Float(2, 1)}, "'x': its low bound 2 is above"),
        ({"x": Float(0, 1, log=True)}, "'x': a log scale needs"),
        ({"x": Float(0, math.inf)}, "'x': its bounds must be finite"),
        ({"x": Int(0, 2.5)}, "'x': its bounds must be integers"),
        ({"x": Choice()}, "'x': it needs from 1"),
        ({"x": Choice("a", "a")}, "'x': it lists a value twice"),
        ({"x": Choice(math.sin)}, "'x': <built-in function sin> cannot be stored"),
        ({"x": Discrete(1, "a")}, "'x': 'a' is not a finite number"),
        ({"x": 3}, "'x' must be a Float"),
        ({"x": (0, 1)}, "'x' must be a Float"),
        ({"z": Float(0, 1)}, "takes no argument named 'z'"),
        ({"y": Float(0, 1).when(z=1)}, "'y' depends on 'z', which is not in the space"),
        ({"x": Choice("a"), "y": Float(0, 1).when(x="b")}, "'y' depends on a value that 'x' never has"),
        ({"x": Float(0, 1), "y": Float(0, 1).when(x=0)}, "'y' must depend on some values of an Int"),
        ({"x": Choice(1).when(y=1), "y": Choice(1).when(x=1)}, "depend on each other"),
        ({"y": Choice(1, 2), "x": Float(0, 1).when(y=1)}, "'x' is not tuned in every trial"),
        ({}, "needs from 1"),
    ],
)
def test_a_wrong_space_is_refused_at_decoration(space, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tune(**space)(lambda x, y=0: 0)
