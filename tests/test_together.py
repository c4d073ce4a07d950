"""The parts with each other."""

import collections
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from examples.fashion_mnist import FOLDER
from torchkiln.tuning import Study

pytestmark = [pytest.mark.slow, pytest.mark.long]

ROOT = Path(__file__).resolve().parent.parent

SWEEP = """
import logging, os, sys
import torch
from torch import nn
from torchkiln.tuning import Float, current_trial, tune

@tune(lr=Float(1e-4, 1e-1, log=True), dropout=Float(0.05, 0.6), weight_decay=Float(1e-4, 1e-1, log=True))
def train(lr, dropout, weight_decay):
    logging.basicConfig()
    logging.getLogger("torchkiln.build").setLevel(logging.INFO)
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    model = nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr, weight_decay=weight_decay)

    @torch.compile(backend="kiln")
    def loss(x):
        return model(x).square().mean(), torch.compiler.is_compiling()

    value, is_compiled = loss(torch.randn(32, 8))
    value.backward()
    torch.compile(optimizer.step, backend="kiln")()
    assert is_compiled
    (current_trial().directory / "worker").write_text(str(os.getpid()))
    return value.item()

train.optimize(int(sys.argv[2]), workers=int(sys.argv[3]), name=sys.argv[1], policy="random", seed=0)
"""


def run_python(*arguments, folder, **environment):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


def test_a_sweep_builds_each_kernel_once_over_all_workers_and_never_falls_back(tmp_path):
    def builds(name, trials, workers):
        done = run_python("-c", SWEEP, name, trials, workers, folder=tmp_path, KILN_CACHE_DIR=str(tmp_path / name))
        return collections.Counter(re.findall(r"Built (\w+)", done.stderr))

    of_one_trial, of_the_sweep = builds("one", 1, 1), builds("sweep", 10, 2)
    assert set(of_one_trial.values()) == {1} and of_the_sweep == of_one_trial
    trials = Study.load("sweep", f"sqlite:///{tmp_path}/kiln-studies.db").trials
    assert [trial.state for trial in trials] == ["completed"] * 10
    assert len({(trial.directory / "worker").read_text() for trial in trials}) == 2


def test_the_example_tunes_and_serves_right_answers(tmp_path):
    if not FOLDER.is_dir():
        is_needed = os.environ.get("KILN_TEST_NEEDS_FASHION_MNIST")
        (pytest.fail if is_needed else pytest.skip)("Debian's dataset-fashion-mnist is not installed.")
    arguments = "-m", "examples.tune_to_serve", "--trials", 2, "--images", 1920
    done = run_python(*arguments, folder=tmp_path, PYTHONPATH=str(ROOT))
    eager, served = map(float, re.search(r"([\d.]+)% in eager, ([\d.]+)% served", done.stdout).groups())
    assert eager > 70 and served == pytest.approx(eager, abs=1)
