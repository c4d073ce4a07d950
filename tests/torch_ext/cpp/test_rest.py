"""The choice between OpenMP's pool and our helpers, on a simulated clock."""

import subprocess
from pathlib import Path

import pytest

from .test_microkernels import COMPILER, FLAGS

CALLS = 20_000


@pytest.fixture(scope="module")
def helped_share(tmp_path_factory):
    driver = tmp_path_factory.mktemp("rest") / "driver"
    subprocess.run([*COMPILER, *FLAGS, Path(__file__).with_name("rest_driver.cpp"), "-o", driver], check=True)
    return lambda *arguments: int(subprocess.check_output([driver, *map(str, (CALLS, *arguments))])) / CALLS


def test_one_stall_costs_the_pool_a_quarter_of_a_second(helped_share):
    assert helped_share(CALLS, 0) == 249 / CALLS


@pytest.mark.parametrize("aten_share", [0, 10])
def test_a_pool_that_keeps_stalling_is_left_alone(helped_share, aten_share):
    assert helped_share(10, aten_share) > 0.99


@pytest.mark.parametrize("aten_share", [50, 100])
def test_a_pool_that_aten_keeps_spinning_is_used_in_spite_of_stalls(helped_share, aten_share):
    assert 0 < helped_share(10, aten_share) < 0.03
