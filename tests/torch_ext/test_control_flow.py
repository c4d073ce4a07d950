"""Branches and loops on data, whose bodies are compiled too."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

from torchkiln.torch_ext import explain, export, load

from .harness import Compiled, assert_close, check, trainable
from .tensors import finite

pytestmark = pytest.mark.slow


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda t: (t @ w).relu(), lambda t: t.flip(1).cos() * 2, (x,)) + 1


def loop(x, w):
    def step(count, t):
        return count + 1, (t @ w).tanh()

    return while_loop(lambda count, t: count < x.gt(0).sum() % 4, step, (torch.zeros((), dtype=torch.long), x.clone()))


def running(x, w):
    def step(state, row):
        return state * row.cos() + row @ w, state.sum(0, keepdim=True)

    return scan(step, x.new_zeros(4), x)


def rows(x, w):
    return map_rows(lambda row: torch.cond(row[0] > 0, lambda r: r @ w, lambda r: r.flip(0), (row,)), x)


@pytest.mark.parametrize("function", [branch, loop, running, rows])
def test_bodies_are_generated_and_exported(function, tmp_path):
    w, inputs = finite(4, 4), [torch.rand(6, 4), -torch.rand(6, 4), torch.eye(4)[torch.arange(6) % 4]]
    compiled = check(function, inputs[0], w)
    assert sum(each.is_body for each in compiled.compilations) >= 1
    export(function, (inputs[0], w), tmp_path / "program.kiln", dynamic_shapes=({0: Dim.DYNAMIC}, None))
    program = load(tmp_path / "program.kiln")
    for x in inputs:
        torch.testing.assert_close(compiled(x, w), function(x, w))
        torch.testing.assert_close(program(x[1:], w), function(x[1:], w))


@pytest.mark.parametrize("function", [branch, running])
def test_gradients_pass_through(function):
    compiled = Compiled(function).check(torch.rand(3, 4, requires_grad=True), trainable(4, 4))
    assert {each.role for each in compiled.compilations if each.is_body} == {"forward", "backward"}


def test_a_scan_whose_first_gradient_is_expanded():
    def product(start, factors):
        return scan(lambda state, row: (state * row, state.clone()), start, factors)[0].sum()

    Compiled(product).check(trainable(3), trainable(2, 3))


def test_a_loop_that_never_runs_returns_copies():
    x = -torch.ones(4, 4)
    assert Compiled(loop)(x, x.clone())[1].data_ptr() != x.data_ptr()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.other = nn.Linear(256, 256), nn.Linear(256, 256)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda t: self.wide(t).relu(), lambda t: self.other(t).sin(), (x,))


@pytest.mark.filterwarnings("error:torchkiln did not")
@torch.no_grad()
def test_layers_in_bodies_are_quantized_and_follow_their_weights(tmp_path):
    model, x, options = Gated(), torch.rand(8, 256), {"quantize": "int8"}
    assert [(each.name, each.format) for each in explain(model, x, options=options).weights] == [
        ("wide.weight", "int8-rows")
    ]
    export(model, (x,), path := tmp_path / "model.kiln", options=options)
    stored = sum(each.nbytes for name, each in load(path)._contents.tensors.items() if "weights/" in name)
    assert stored < 1.2 * 2 * 256 * 256
    for given in x, -x:
        assert torch.dist(load(path)(given), model(given)) < 0.02 * model(given).norm()
    frozen = Compiled(model, freeze=True)
    frozen(x)
    model.wide.weight.data.neg_()
    assert_close(frozen(x), model(x))
