"""What a worker's process takes over from the script, beyond plain data."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchkiln.tuning.workers import random_streams

MODULE = """
import math
import numpy as np
WEIGHTS, ACTIVATION, HOOKS = np.zeros(2), math.sin, {}

def score():
    return WEIGHTS.sum() + ACTIVATION(0) + sum(hook() for hook in HOOKS.values())
"""
SCRIPT = """
import math, numpy as np, scoring
from torchkiln.tuning import Float, tune

scoring.WEIGHTS, scoring.ACTIVATION, scoring.HOOKS["bonus"] = np.full(2, 10.0), math.cos, lambda: 300
print(tune(x=Float(0, 1))(lambda x: scoring.score()).optimize(2, workers=2, policy="random").best.value)
"""


def test_arrays_and_functions_that_the_script_puts_in_a_module_reach_workers():
    Path("scoring.py").write_text(MODULE)
    Path("script.py").write_text(SCRIPT)
    assert float(subprocess.check_output([sys.executable, "script.py"], timeout=300)) == 321


def test_each_trial_seeds_the_gpus_differently(monkeypatch):
    torch.manual_seed(7)
    streams, seeds = random_streams.RandomStreams(first_number=4), []
    monkeypatch.setattr(random_streams, "process_identity", lambda: ("a worker", 0))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    for number in 4, 5, 6:
        streams.enter(number)
    assert seeds == [7, 8, 9] and torch.initial_seed() == 7


COMMON = """
import logging, os, threading, types
import numpy as np
LOG, LOCK, MISSING, DATA = logging.getLogger("common"), threading.Lock(), object(), np.ones(200_000)
TOKEN, CONFIG = os.environ.get("TOKEN"), types.SimpleNamespace(rate=1)
MODEL, NOISE = None, np.random.rand(3)

def never_called():
    return NOISE

def load(value):
    global MODEL
    MODEL = value

def score(default=MISSING):
    with LOCK:
        LOG.debug("%s %s", TOKEN, NOISE)
        assert default is MISSING
        return DATA.mean() * CONFIG.rate + (0 if MODEL is None else MODEL.sum())
"""
SENDER = """
import os, subprocess, sys, threading, numpy as np
os.environ["TOKEN"] = "sesame"
import common
from torchkiln.tuning.workers.payload import pack

def work():
    {inside}
    print(common.score())

{change}
payload = pack(work, is_local={is_local})
assert {is_local} or b"sesame" not in payload
del os.environ["TOKEN"]
worker = "import sys, torchkiln.tuning.workers.payload as p; p.unpack_and_call(sys.stdin.buffer.read())"
subprocess.run([sys.executable, "-c", worker], input=payload)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_local", "change", "inside", "expected"),
    [
        (True, "common.MODEL = np.ones(300_000); common.DATA[:] = 2", "", "300002.0"),
        (True, "common.load(threading.Lock())", "", "`common.MODEL`"),
        (False, "print(len(common.DATA), common.TOKEN, common.LOCK, common.LOG, file=sys.stderr)", "", "1.0"),
        (False, "common.MODEL = np.array([b'sesame'])", "", "`common.MODEL`"),
        (False, "common.CONFIG.rate = 3", "", "`common.CONFIG`"),
        (False, "_ih = ['common.CONFIG.rate = 3']; exec(_ih[0], dict(common=common))", "", "`common.CONFIG`"),
        (False, "common.MODEL = model = np.ones(4)", "common.MODEL = model", "5.0"),
    ],
)
def test_an_object_put_in_a_module_reaches_the_worker_or_is_refused_by_name(is_local, change, inside, expected):
    Path("common.py").write_text(COMMON)
    Path("script.py").write_text(SENDER.format(is_local=is_local, change=change, inside=inside))
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=300, check=True)
    if expected.startswith("`"):
        assert not result.stdout and f"Assign {expected} inside the tuned function" in result.stderr
    else:
        assert result.stdout.strip() == expected, result.stderr
