"""Trials on a real Ray cluster of several nodes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ray_cluster import ray_cluster

pytestmark = [pytest.mark.slow, pytest.mark.long]

PRELUDE = """
import json, os, pathlib, sys, time
import ray
from torchkiln.tuning import Float, current_trial, tune

def node():
    return ray.get_runtime_context().get_node_id()

def show(study):
    pathlib.Path("trials.json").write_text(json.dumps([[t.state, t.params["x"], t.value] for t in study.trials]))

here, quietly = pathlib.Path.cwd(), {"policy": "random", "progress": False, "executor": "ray"}
"""


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as cluster:
        cluster.nodes = [cluster.add_node(), cluster.add_node(resources={"licence": 1})]
        yield cluster


def start(cluster, script):
    environment = os.environ | cluster.environment | {"RAY_ADDRESS": cluster.address}
    return subprocess.Popen([sys.executable, "-c", PRELUDE + script], env=environment)


def finish(driver):
    try:
        assert driver.wait(240) == 0
    finally:
        driver.kill()
    return json.loads(Path("trials.json").read_text())


def test_trials_run_on_every_node_and_a_removed_one_loses_none(cluster):
    doomed = cluster.add_node()
    script = f"""
@tune(x=Float(0, 1))
def train(x):
    (here / f"on-{{node()}}").write_text(str(x))
    while node() == {doomed!r} or len(list(here.glob("on-*"))) < 3:
        time.sleep(0.05)
    return x

show(train.optimize(trials=12, heartbeat=1, **quietly))
"""
    driver, deadline = start(cluster, script), time.monotonic() + 240
    while len(list(Path().glob("on-*"))) < 3 and driver.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    cluster.remove_node(doomed)
    trials = finish(driver)
    values = {value for state, _, value in trials if state == "completed"}
    assert len(values) == 12 and float(Path(f"on-{doomed}").read_text()) in values
    assert {state for state, *_ in trials} == {"completed", "lost"}


def test_resources_choose_the_node_and_mistakes_name_their_cause(cluster):
    script = f"""
import pytest
from torchkiln.tuning import Policy, TrialsFailed

@tune(x=Float(0, 1))
def train(x, fails=False):
    assert node() == {cluster.nodes[1]!r} and not fails, "as it was told"
    return x

with pytest.raises(ValueError, match="'GPU': 1.0.*no node has all of it"):
    train.optimize(resources={{"gpu": 1}}, **quietly)
with pytest.raises(ValueError, match="'CPU' must be a number"):
    train.optimize(resources={{"CPU": "two"}}, **quietly)
assert not list(here.glob("*.db"))
assert not train.optimize(workers=1, timeout=1, storage="sqlite://", resources={{"gpu": 1}}, **quietly).trials
with pytest.raises(TrialsFailed, match="as it was told"):
    train.optimize(fixed={{"fails": True}}, resources={{"licence": 1}}, **quietly)
with pytest.raises(RuntimeError, match="(?s)A worker could not go on.*NotImplementedError"):
    train.optimize(workers=1, **{{**quietly, "policy": Policy()}})
show(train.optimize(trials=4, storage="sqlite://", resources={{"licence": 0.5, "CPU": 0.5}}, **quietly))
"""
    assert [(state, x == value) for state, x, value in finish(start(cluster, script))] == [("completed", True)] * 4


def test_a_trial_that_has_begun_outlives_the_timeout(cluster):
    script = """
deadline = time.time() + 25

@tune(x=Float(0, 1))
def train(x):
    time.sleep(max(deadline + 3 - time.time(), 0))
    return x

ray.init("auto")
show(train.optimize(workers=2, timeout=deadline - time.time(), resources={"licence": 1}, **quietly))
"""
    assert [state for state, *_ in finish(start(cluster, script))] == ["completed"]


def test_ctrl_c_ends_the_trials_on_the_nodes(cluster):
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)

@tune(x=Float(0, 1))
def train(x):
    try:
        (here / "begun").touch()
        while True:
            time.sleep(0.05)
    finally:
        (here / "ended").touch()

train.optimize(workers=1, **quietly)
"""
    driver, deadline = start(cluster, script), time.monotonic() + 240
    try:
        while not Path("begun").exists() and driver.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        driver.send_signal(signal.SIGINT)
        driver.wait(60)
    finally:
        driver.kill()
    assert Path("ended").exists()


def test_no_secret_is_uploaded_and_the_driver_opens_no_port(cluster):
    """Under `uv run`, Ray makes the working folder the job's `working_dir`. This hook does the same."""
    for name in (
        ".env",
        "prod.env",
        "tls/server.PEM",
        "key_file.json",
        "hf_token.txt",
        ".aws/credentials",
        "config.yaml",
    ):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("sesame")
    Path("tls/account[1].json").write_text('{"k": "-----BEGIN PRIVATE KEY-----"}')
    # These nodes share a disk. If each unpacked the upload, a late one would replace the folder under the worker.
    upload = {"working_dir": ".", "config": {"eager_install": False}}
    Path("helpers.py").write_text(f"SCALE = 1\ndef hook(settings):\n    return settings | {upload}")
    script = """
import pickle, psutil, helpers

os.environ["RAY_RUNTIME_ENV_HOOK"], helpers.SCALE = "helpers.hook", 10
os.environ["UV"] = "uv"

class Checkpoint:
    pass

def ports():
    return {each.laddr.port for each in driver().net_connections() if each.status == "LISTEN"}

def driver(pid=os.getpid()):
    return psutil.Process(pid)

@tune(x=Float(0, 1))
def train(x):
    shipped = {str(path) for path in pathlib.Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}
    assert shipped == {"helpers.py", "config.yaml"} and ports() == rays_own, (shipped, ports())
    pickle.dumps(Checkpoint())
    return x * helpers.SCALE

from torchkiln.tuning.workers.ray_cluster import connect
connect()
rays_own = ports()
show(train.optimize(trials=2, workers=1, **quietly))
"""
    assert [(state, value == 10 * x) for state, x, value in finish(start(cluster, script))] == [("completed", True)] * 2
