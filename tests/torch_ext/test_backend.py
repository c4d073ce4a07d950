"""The backend as `torch.compile` reaches it."""

import gc
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

from torchkiln.torch_ext import explain

from .harness import Compiled, assert_close

SCRIPT = """
import logging, torch
logging.basicConfig()
logging.getLogger("torchkiln.build").setLevel(logging.INFO)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.LayerNorm(16))
compiled = torch.compile(model, backend="kiln", dynamic=False)
for x in torch.randn(3, 8), torch.randn(5, 8):
    torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
"""


def run_script(**environment):
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def small_model():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3))


@pytest.mark.slow
def test_without_a_compiler_there_is_one_warning_and_the_right_result():
    messages = run_script(CXX="no-such-compiler")
    assert messages.count("RuntimeWarning") == 1
    assert "no-such-compiler" in messages


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"frozen": True}}, "option 'frozen'. Known: 'disable'"),
        ({"options": {"disable": ["fold"]}}, "pass 'fold'. Known: .*'fold_constants'"),
        ({"mode": "fastest"}, "mode 'fastest'. Known: 'default'"),
    ],
)
def test_an_unknown_setting_lists_the_known_ones(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(torch.sin, backend="kiln", **settings)(torch.ones(2))


def test_weights_are_read_afresh_on_each_call():
    model, x = small_model(), torch.randn(4, 8)
    compiled = torch.compile(model, backend="kiln")
    with torch.no_grad():
        compiled(x)
        model[0].weight.data.mul_(-2)
        model[3].bias = nn.Parameter(torch.ones(3))
        assert_close(compiled(x), model(x))


@pytest.mark.slow
def test_gradients():
    Compiled(small_model()).check(torch.randn(4, 8, requires_grad=True))


def test_inference_mode():
    with torch.inference_mode():
        Compiled(small_model()).check(torch.randn(4, 8))


def test_explain_names_the_passes_the_kernels_and_each_fallback():
    def model(x):
        return (x.exp() * 1 + x.exp()).kthvalue(2).values

    report = explain(model, torch.randn(4, 8))
    [kernel], [fallback] = report.kernels, report.fallbacks
    assert kernel.operators == ["aten.exp.default", "aten.add.Tensor"]
    assert (fallback.operator, fallback.reason) == ("aten.kthvalue.default", "no code is generated for this operator")
    assert "(x.exp() * 1 + x.exp()).kthvalue(2)" in fallback.line
    for fact in "merge_duplicate x1", "exp, add -> float32[4, 8]", "aten.kthvalue.default: no code":
        assert fact in str(report)
    assert "cse" not in str(explain(model, torch.randn(4, 8), options={"disable": ["cse"]}))


@pytest.mark.slow
def test_explain_can_be_repeated_and_leaves_the_model_compilable():
    def model(x, *, scale):
        return x.sin() * scale

    for size in range(2, 12):
        [kernel] = explain(model, torch.ones(size), kwargs={"scale": 2}).kernels
        assert kernel.results == [f"float32[{size}]"]
    compiled = Compiled(model)
    compiled(torch.ones(3), scale=2)
    assert len(compiled.compilations) == len(explain(compiled.compiled, torch.ones(3), kwargs={"scale": 2}).graphs) == 1


def test_a_private_api_that_torch_has_dropped_is_named(monkeypatch):
    monkeypatch.delattr("torch._dynamo.eval_frame.reset_code")
    with pytest.raises(ImportError, match=rf"private API that torch {re.escape(torch.__version__)} .*'reset_code'"):
        explain(torch.sin, torch.ones(1))


@pytest.mark.parametrize("was_enabled", [True, False])
def test_garbage_collection_is_left_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        torch.compile(lambda x: x.sin() + was_enabled, backend="kiln")(torch.ones(3))
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
