"""`quantize` names the weights of layers that Dynamo leaves to eager."""

import functools
import re
import types
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from torchkiln.torch_ext import compile_module, explain, recording

INT8 = {"quantize": "int8"}
X = torch.ones(4, 128)


class Disabled(nn.Linear):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(128, 128)

    def forward(self, x):
        return self.layer(x).relu()


class Beside(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.first, self.other = Block(), other

    def forward(self, x):
        return self.other(self.first(x)).tanh()


class Loop(nn.Module):
    """Dynamo gives up on a frame with a break in a loop, and starts at none of torch's own layers."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            torch._dynamo.graph_break()
        return x


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def named_by(function, *args):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        function(*args)
    return [name for each in seen for name in re.findall(r"(\S+), 16,384 weights in float32", str(each.message))]


def quantized(model):
    return torch.compile(model, backend="kiln", options=INT8)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: Disabled(128, 128), ["weight"]),
        (lambda: Beside(Disabled(128, 128)), ["other.weight"]),
        (lambda: Loop(nn.Linear(128, 128)), ["layers.0.weight"]),
        (lambda: Loop(Block(), Block(), nn.Linear(128, 128), Block()), ["layers.2.weight"]),
        (lambda: Loop(Block(), Block()), []),
    ],
)
def test_they_are_named_once_and_explain_lists_them(make, names, tmp_path):
    model = quantized(make())
    assert [named_by(model, x) for x in (X, X, X[:3])] == [names, [], []]
    reports = []
    assert named_by(lambda: reports.append(explain(make(), X, options=INT8))) == names
    assert [each.name for each in reports[0].weights if not each.is_quantized] == names
    reports[0].save(tmp_path / "report.html")
    for text in str(reports[0]), (tmp_path / "report.html").read_text():
        assert ("16,384 weights are not quantized" in text) == bool(names) and all(name in text for name in names)


def _in_place(model):
    model.compile(backend="kiln", options=INT8)
    return model


@pytest.mark.parametrize(
    "way_in",
    [
        _in_place,
        lambda model: compile_module(model, INT8),
        lambda model: quantized(model.forward),
        lambda model: quantized(lambda x: model(x) + 1),
        lambda model: quantized(functools.partial(model.forward)),
        lambda model: quantized(types.MethodType(lambda self, x: self.model(x), types.SimpleNamespace(model=model))),
    ],
)
def test_however_the_model_is_compiled(way_in):
    assert named_by(way_in(Beside(Disabled(128, 128))), X) == ["other.weight"]


def test_after_the_model_has_run_with_other_options():
    model = Loop(Block(), nn.Linear(128, 128))
    assert named_by(torch.compile(model, backend="kiln", options={"freeze": True}), X) == []
    assert named_by(quantized(model), X) == ["layers.1.weight"]


@pytest.mark.parametrize("way_in", [quantized, _in_place, lambda model: compile_module(model, INT8)])
@pytest.mark.parametrize("make", [Block, lambda: Beside(nn.Linear(128, 128))])
def test_a_weight_that_a_whole_graph_does_not_use_is_not_named(make, way_in):
    model = make()
    model.spare = nn.Linear(128, 128)
    model.register_forward_pre_hook(lambda module, args: None)
    assert named_by(way_in(model), X) == []


def test_a_second_model_that_shares_the_graphs():
    models = [quantized(Beside(Disabled(128, 128))) for _ in range(2)]
    assert [named_by(each, X) for each in models] == [["other.weight"]] * 2


def test_weights_that_a_shared_graph_read_before_a_later_trace_are_not_named():
    class Branching(Beside):
        def forward(self, x):
            return y.sin() if (y := self.first(x)).sum() * x[0, 0] > 0 else y.cos()

    first, second = (quantized(Branching(None)) for _ in range(2))
    assert named_by(first, X) == named_by(second, X) == named_by(second, -X) == []


def test_a_tied_layer_whose_table_is_captured_and_a_buffer():
    model = nn.Sequential(nn.Embedding(128, 128), Disabled(128, 128), Disabled(128, 128))
    model[1].weight = model[0].weight
    del model[2].weight
    model[2].register_buffer("weight", torch.randn(128, 128))
    compiled = quantized(lambda ids: model[2](model[1](model[0](ids))))
    assert {"1.weight", "2.weight"} <= {*named_by(compiled, torch.arange(4))}


def test_a_recording_lists_them():
    with recording(INT8) as report:
        assert named_by(torch.compile(Beside(Disabled(128, 128)), backend="kiln"), X) == ["other.weight"]
    assert [each.name for each in report.uncaptured] == ["other.weight"]


def test_a_graph_that_the_backend_leaves_to_eager():
    with forward_ad.dual_level():
        assert named_by(quantized(Block()), X) == ["layer.weight"]


def test_a_call_that_fails_keeps_its_own_error():
    model = quantized(Loop(Disabled(64, 128), Block()))
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        warnings.filterwarnings("error", "torchkiln did not quantize")
        model(X)
    assert named_by(quantized(Beside(Disabled(128, 128))), X) == ["other.weight"]
