"""The ranks of one job, under each launcher."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch import distributed

from torchkiln.tuning import Float, Study, tune
from torchkiln.tuning.workers.launchers import Launch, find_launch, meeting_place
from torchkiln.tuning.workers.loop import Task, Worker
from torchkiln.tuning.workers.ranks import StoreRanks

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


@pytest.mark.slow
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


LAUNCHED = """
import json, os, sys
from torch import distributed
from torchkiln.tuning import Float, current_trial, tune

rank, seen = int(sys.argv[1]), []
if sys.argv[2] == "group":
    distributed.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)

@tune(x=Float(0, 1))
def train(x, device):
    seen.append([x, str(current_trial().directory)])
    yield x

if sys.argv[2] == "deepspeed":
    train.optimize(2, name="before the group", policy="random", fixed={"device": rank})
    distributed.init_process_group("gloo")
for _ in range(2):
    train.optimize(2, policy="random", fixed={"device": rank})
json.dump(seen, open(f"rank-{rank}.json", "w"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["deepspeed", "srun", "group"])
def test_the_ranks_of_other_launchers_take_the_same_trials(launcher, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        "deepspeed": "RANK={0} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={1} TORCHELASTIC_RESTART_COUNT={0}",
        "srun": "SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2] MASTER_PORT={1}",
        "group": "",
    }[launcher]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", LAUNCHED, str(rank), launcher],
            env=os.environ | dict(pair.split("=") for pair in variables.format(rank, port).split()),
        )
        for rank in range(2)
    ]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second and len(first) >= 4


def on_each_rank(store, act, size=3):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: act(StoreRanks(store, rank, size)), range(size), timeout=120))


def test_ranks_that_restart_on_a_used_store_read_nothing_from_before():
    store = distributed.HashStore()
    for life, size in enumerate([3, 3, 2, 4]):
        heard = on_each_rank(store, lambda ranks, life=life: ranks.gather([life, ranks.rank]), size)
        assert heard == [[[life, rank] for rank in range(size)]] * size


def test_nobody_waits_for_a_rank_that_has_left():
    def act(ranks):
        if ranks.rank != 1:
            for _ in range(2):
                with pytest.raises(RuntimeError, match="Rank 1 has left"):
                    ranks.gather(None)
        ranks.leave()
        return ranks.rank

    assert on_each_rank(distributed.HashStore(), act) == [0, 1, 2]


def test_a_trial_that_one_rank_cuts_short_is_not_completed():
    def act(ranks):
        study = Study("s", {"x": Float(0, 1)}, policy="random")
        Worker(study, Task(lambda x: (yield from [3, 2, 1][: 3 - ranks.rank]), {}, 1, None, 0), ranks).run()

    on_each_rank(distributed.HashStore(), act, 2)
    assert [(trial.state, trial.value) for trial in Study.load("s").trials] == [("stopped", 2)]


def test_which_launcher_counts():
    step = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}
    assert find_launch(step) == Launch("srun", 3, 4)
    assert find_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}) is None  # sbatch runs its script once.
    assert find_launch(step | {"RANK": "9", "WORLD_SIZE": "16"}) == Launch("torchrun", 9, 16)
    mpi = find_launch(step | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"})
    with pytest.raises(RuntimeError, match=r"rank 1 of 2.*MASTER_ADDR.*ranks='independent'"):
        meeting_place(mpi, {})
    with pytest.raises(RuntimeError, match="Lightning has started this script again"):
        find_launch({"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "2"})
    nodes = {"SLURM_STEP_NODELIST": "rack[2-3]-gpu[07,09],login1", "SLURM_JOB_ID": "5"}
    places = [meeting_place(find_launch(step), nodes | {"SLURM_STEP_ID": number}) for number in "001"]
    assert places[0] == places[1] != places[2] and places[0][0] == "rack2-gpu07"


def test_tasks_that_are_workers_of_their_own_wait_for_nobody(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    train = tune(x=Float(0, 1))(lambda x: x)
    with ThreadPoolExecutor() as pool:
        for settings in {"ranks": "independent"}, {"executor": pool}:
            assert len(train.optimize(2, policy="random", **settings).trials) == 2
