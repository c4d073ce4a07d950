import sys

import pytest
import torch
from typer.testing import CliRunner

from torchkiln.cli.main import app
from torchkiln.torch_ext.lowering.table import LOWERINGS

SCRIPT = """
import sys, torch
from beside_the_script import wave

def model():
    return wave, (torch.ones(5),), {"scale": 3}

def tensor():
    return torch.ones(2)

def sized(size):
    return wave, torch.ones(size)

if __name__ == "__main__" and sys.argv[1:]:
    print("arguments", sys.argv[1:])
    compiled = torch.compile(wave, backend="kiln")
    for _ in range(3):
        compiled(torch.ones(int(sys.argv[1]), requires_grad=True)).sum().backward()
    sys.exit(int(sys.argv[-1]))
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "beside_the_script.py").write_text("def wave(x, scale=2):\n    return x.sin() * scale + x.sin()\n")
    monkeypatch.chdir(tmp_path)
    yield
    for name in "train", "beside_the_script":
        sys.modules.pop(name, None)


def explain(arguments, status=0):
    result = CliRunner().invoke(app, ["explain", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_a_script_gets_its_arguments_and_each_graph_is_reported_once(tmp_path):
    output = explain("--html r.html --check train.py 7 --check 0")
    for fact in "arguments ['7', '--check', '0']", "Graph 2 (backward)", "float32[7]", "Check passed":
        assert fact in output
    assert "Graph 3" not in output and " beside_the_script.py:2" in output
    assert "KILN_EXPORT" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_a_failing_script_keeps_its_status_and_is_still_reported():
    assert "Graph 1 (forward)" in explain("train.py 7 3", status=3)


def test_a_script_that_dynamo_skips_gets_the_reason(tmp_path):
    (tmp_path / "rnn.py").write_text(
        "import torch\ntorch.compile(torch.nn.Sequential(torch.nn.GRU(2, 2)), backend='kiln')(torch.ones(3, 2))"
    )
    assert "allow_rnn" in (output := explain("rnn.py", status=1)) and "must call" not in output


def test_a_function_with_a_pass_left_out():
    output = explain("--disable cse,dce train.py:model")
    assert "sin x2" in output and "float32[5]" in output


def test_a_failed_check(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.sin.default, LOWERINGS[torch.ops.aten.cos.default])
    assert "Check failed. Kernel loops_" in explain("--check train.py:model", status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("missing.py:model", 2, "there is no file missing.py."),
        ("train.py:missing", 2, "train.py has no function missing"),
        ("train.py:tensor", 2, "must return (model, args)"),
        ("train.py:sized", 2, "must take no arguments"),
        ("train.py:model --check", 2, "Options go before train.py:model"),
        ("--disable fold train.py", 2, "'fold_constants'"),
        ("--html nowhere/r.html train.py", 2, "there is no folder nowhere"),
        ("train.py", 1, 'torch.compile(..., backend="kiln")'),
    ],
)
def test_bad_input_is_a_message(arguments, status, message):
    assert message in explain(arguments, status)
