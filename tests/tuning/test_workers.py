"""Several processes on one study."""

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
from torchkiln.tuning.workers.processes import WorkerError, shares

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


def test_local_workers_take_a_closure_divide_the_cores_and_are_replaced():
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


TORCHRUN = """
import json, os, torch
from torch import distributed
from torchkiln.tuning import Float, Policy, current_trial, tune

class StopOdd(Policy):
    def stop(self, spec, trials):
        return [trial.number for trial in trials if trial.number % 2 and len(trial.curve) == 2]

distributed.init_process_group("gloo")
rank, seen = distributed.get_rank(), []

@tune(x=Float(0, 1))
def train(x):
    for step in range(4):
        total = torch.tensor(x, dtype=torch.float64)
        distributed.all_reduce(total)
        seen.append([current_trial().number, x, step])
        if rank == 1 and current_trial().number == 2 and step == 1:
            raise ValueError("only on the second rank")
        yield total + 100 * rank

study = train.optimize(trials=5, stopping=StopOdd(), policy="random")
json.dump([study.name, study.best.params, seen], open(f"rank-{rank}.json", "w"))
distributed.destroy_process_group()
"""


def test_under_torchrun_all_ranks_run_each_trial_and_stop_together(monkeypatch):
    Path("script.py").write_text(TORCHRUN)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    subprocess.run(
        [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", "script.py"], check=True, timeout=300
    )
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    trials = Study.load(first[0]).trials
    assert [(trial.state, len(trial.curve)) for trial in trials] == [
        ("completed", 4),
        ("stopped", 2),
        ("failed", 1),
        ("stopped", 2),
        ("completed", 4),
    ]
    assert "only on the second rank" in trials[2].note
    assert trials[0].value == 2 * trials[0].params["x"]
