"""Several processes on one study."""

import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torchkiln.tuning import Float, Study, current_trial, tune
from torchkiln.tuning.workers.payload import pack
from torchkiln.tuning.workers.processes import WorkerError
from torchkiln.tuning.workers.shares import shares, usable_cores

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, sys, time
from torchkiln.tuning import Float, current_trial, tune

@tune(x=Float(0, 1))
def train(x):
    trial = current_trial()
    yield x + 1
    if trial.number in (3, 10, 11, 25) and trial.record.first_attempt is None:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.05)
    yield x
    open(f"finished-{trial.number}", "w").close()

open(f"ready-{os.getpid()}", "w").close()
sys.stdin.read()
train.optimize(trials=60, name="shared", storage=sys.argv[1], heartbeat=1, policy="random", progress=False)
"""


def wait_until(condition):
    end = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


def test_sixteen_workers_start_at_once_on_a_new_database_and_some_are_killed(database):
    Path("script.py").write_text(SCRIPT)
    workers = [subprocess.Popen([sys.executable, "script.py", database], stdin=subprocess.PIPE) for _ in range(16)]
    try:
        wait_until(lambda: len(list(Path().glob("ready-*"))) == 16)
        for worker in workers:
            worker.stdin.close()
        statuses = [worker.wait(300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    trials = Study.load("shared", database).trials
    lost, completed = ([trial for trial in trials if trial.state == state] for state in ("lost", "completed"))
    assert set(statuses) == {0, -signal.SIGKILL}
    assert len(completed) == 60 == len(trials) - len(lost)
    assert len({trial.params["x"] for trial in completed}) == 60
    assert {trial.params["x"] for trial in lost} <= {trial.value for trial in completed}
    finished = [trials[int(path.name.partition("-")[2])] for path in Path().glob("finished-*")]
    assert all(trial.value == trial.params["x"] for trial in finished)
    assert len(lost) >= statuses.count(-signal.SIGKILL)


def test_local_workers_take_a_closure_divide_the_cores_and_are_replaced(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    offset = 10

    @tune(x=Float(0, 1))
    def train(x):
        if current_trial().number == 2:
            os._exit(9)
        (current_trial().directory / "process").write_text(f"{os.getpid()} {os.environ['OMP_NUM_THREADS']}")
        return x + offset

    study = train.optimize(trials=8, workers=2, heartbeat=0.5, policy="random")
    completed = [trial for trial in study.trials if trial.state == "completed"]
    assert len(completed) == 8 and study.trials[2].state == "lost"
    for trial in completed:
        process, threads = map(int, (trial.directory / "process").read_text().split())
        assert process != os.getpid() and threads <= (os.cpu_count() + 1) // 2
        assert trial.value == trial.params["x"] + offset


def test_a_function_that_exits_does_not_pass_for_a_finished_run():
    with pytest.raises(WorkerError, match=r"(?s)in <lambda>.*SystemExit"):
        tune(x=Float(0, 1))(lambda x: sys.exit()).optimize(4, workers=2, policy="random")


def test_gpus_are_dealt_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5, 6")
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares(2)] == ["4,6", "5"]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares(4)] == ["4", "5", "6", "4"]


def test_thread_counts_that_the_user_has_set_stay(monkeypatch):
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MKL_NUM_THREADS", "7")
    assert shares(1) == [dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(usable_cores()))]
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert shares(2) == [{}, {}]


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("2:cpu,cpuacct:/docker/a\n0::/", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_control_groups_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


def test_what_cannot_reach_a_worker_is_named():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot pickle '_thread\.lock' object\. Make that object inside"):
        tune(x=Float(0, 1))(lambda x: lock.locked()).optimize(2, workers=2)


@pytest.mark.parametrize(
    "arguments, cause", [({"executor": "dask"}, "'ray' or a concurrent"), ({"resources": {"GPU": 1}}, "goes with")]
)
def test_a_wrong_executor_is_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        tune(x=Float(0, 1))(lambda x: x).optimize(**arguments)


def test_an_executor():
    with ThreadPoolExecutor(3) as pool:
        study = tune(x=Float(0, 1))(lambda x: x).optimize(9, workers=3, executor=pool, policy="random")
    assert [trial.state for trial in study.trials] == ["completed"] * 9


UNGUARDED = """
import signal, time
from torchkiln.tuning import Float, current_trial, tune

@tune(x=Float(0, 1))
def train(x):
    open(f"started-{current_trial().number}", "w").close()
    time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit "ignore".
train.optimize(trials=2, workers=2, name="a", policy="random")
"""


def test_ctrl_c_leaves_a_study_that_resumes():
    Path("script.py").write_text(UNGUARDED)
    with subprocess.Popen([sys.executable, "script.py"], process_group=0, stderr=subprocess.DEVNULL) as script:
        try:
            wait_until(lambda: len(list(Path().glob("started-*"))) == 2)
        finally:
            os.killpg(script.pid, signal.SIGINT)
    assert [trial.state for trial in Study.load("a").trials] == ["lost", "lost"]  # At once, not when the leases end.
    trials = tune(x=Float(0, 1))(lambda x: x).optimize(2, name="a").trials
    assert [trial.state for trial in trials] == ["lost", "lost", "completed", "completed"]
    assert {trial.params["x"] for trial in trials[:2]} == {trial.value for trial in trials[2:]}


HELPERS = """
import argparse

DATASET, UNUSED_KEY = "toy", ""
CONFIG = argparse.Namespace(scale=1, x=None)

class Defaults:
    depth = 1

def describe():
    return [DATASET, CONFIG.scale, CONFIG.x is not None, Defaults.depth]
"""
SETTINGS = """
import dataclasses, json, multiprocessing, pickle, random, sys, warnings
from concurrent.futures import ProcessPoolExecutor
import numpy as np, torch
import helpers, late
from helpers import CONFIG, describe
from torchkiln.tuning import Float, current_trial, tune

@dataclasses.dataclass
class Config:
    x: float

class Unnamed:
    pass

def activation():
    pass

@tune(x=Float(0, 1))
def train(x):
    import late
    CONFIG.x, folder = x, current_trial().directory
    torch.save(Config(x), folder / "config")
    assert torch.load(folder / "config") == Config(x) and pickle.loads(pickle.dumps(activation)) is activation
    backends = torch.backends
    seen = [
        *(torch.get_default_dtype(), backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision),
        *(backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        *(torch.is_autocast_enabled("cpu"), torch.get_num_threads(), torch.initial_seed(), np.geterr()["divide"]),
        *(torch._dynamo.config.cache_size_limit, ("error", None, FutureWarning, None, 0) in warnings.filters),
        *(describe(), late.LEVEL, sys.argv, type(pickle.load(open("unnamed", "rb"))).__name__),
    ]
    draws = [random.random(), np.random.random(), torch.rand(()).item()]
    (folder / "seen").write_text(json.dumps([repr(seen), draws]))
    return x

def run(**settings):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(5)
    trials = train.optimize(3, policy="random", **settings).trials
    return [json.loads((trial.directory / "seen").read_text()) for trial in trials]

if __name__ == "__main__":
    pickle.dump(Unnamed(), open("unnamed", "wb"))
    helpers.DATASET, CONFIG.scale, helpers.Defaults.depth, late.LEVEL = "real", 2, 3, 4
    torch.set_default_dtype(torch.float64)
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
    torch.backends.cudnn.benchmark = True
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    torch.serialization.add_safe_globals([Config])
    torch._dynamo.config.cache_size_limit = 77
    np.seterr(divide="raise")
    warnings.simplefilter("error", FutureWarning)
    with torch.no_grad(), torch.autocast("cpu"), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        runs = [run(workers=2), run(executor=pool), run()]
    json.dump(runs, open("runs.json", "w"))
"""


def test_workers_compute_what_the_scripts_process_would(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    for name, text in {"script": SETTINGS, "helpers": HELPERS, "late": "LEVEL = 0"}.items():
        Path(f"{name}.py").write_text(text)
    subprocess.run([sys.executable, "script.py", "--flag"], check=True, timeout=300)
    *elsewhere, own = json.loads(Path("runs.json").read_text())
    assert "['real', 2, True, 3], 4" in own[0][0]
    for trials in elsewhere:
        assert [seen for seen, _ in trials] == [seen for seen, _ in own]
        assert trials[0][1] == own[0][1] and len({draw for _, draws in trials for draw in draws}) == 9


def test_another_machine_gets_only_what_the_function_uses(monkeypatch, tmp_path):
    Path("own_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("API_KEY", "sesame")
    monkeypatch.setattr(sys, "argv", ["script.py", "--key", "sesame"])
    helpers, environ = importlib.import_module("own_helpers"), os.environ
    monkeypatch.setitem(sys.modules, "own_helpers", sys.modules.pop("own_helpers"))
    helpers.DATASET, helpers.UNUSED_KEY = "the real one", "sesame"
    payload = pack(lambda: (helpers.describe(), environ["HOME"]), is_local=False)
    assert b"the real one" in payload and b"sesame" not in payload
