import subprocess
import sys

import pytest
import torch

from benchmarks.gpu import workloads
from benchmarks.gpu.checkout import ROOT

BARE = """
import pathlib, sys
from importlib import metadata
from benchmarks.gpu.checkout import stand_in_for_install
stand_in_for_install(pathlib.Path(sys.argv[1]))
import torchkiln.torch_ext
print(pathlib.Path(torchkiln.torch_ext.__file__).resolve(), *metadata.entry_points(group="torch_dynamo_backends").names)
"""


def test_a_bare_checkout_finds_the_package_and_its_backend(tmp_path):
    printed = subprocess.check_output([sys.executable, "-S", "-c", BARE, tmp_path], cwd=ROOT, text=True)
    assert printed.split() == [str(ROOT / "torch_ext" / "__init__.py"), "kiln"]


@pytest.mark.parametrize("name", ["ranker", "minilm", "distilgpt2", "train-cnn"])
def test_a_model_runs_with_no_hub(name):
    model, args = workloads.build(name, torch.device("cpu"))
    assert len(args[0]) == 2 and model(*args).isfinite().all()
