"""Equal blocks are lowered and planned once, and the plan is still the one that the whole graph would get."""

import pytest
import torch
import transformers
from torch import nn

from torchkiln.torch_ext import compiler, export, load

from .harness import Compiled, assert_close

pytestmark = pytest.mark.slow


class Stack(nn.Module):
    """`between(x, number)` runs after each layer."""

    def __init__(self, between=lambda x, number: x, keeps=(), depth=11):
        super().__init__()
        layers = (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(depth))
        self.layers, self.between, self.keeps = nn.ModuleList(layers), between, keeps

    def forward(self, x):
        kept, shared = [], x.cos().softmax(0)
        for number, layer in enumerate(self.layers):
            x = self.between(x + layer(x) * shared, number)
            kept += [x] * (number in self.keeps)
        return x.tanh(), *kept


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, num_hidden_layers=10, **sizes)).eval()

    def with_cache(ids):
        result = model(ids)
        return result.logits, [(layer.keys, layer.values) for layer in result.past_key_values.layers]

    return with_cache, torch.randint(50, (2, 7))


def outline(compiled):
    [segment] = compiled.compilations[0].plan.segments
    names = [[getattr(each, "tensor", each) for each in launch.arguments] for launch in segment.launches]
    return [(launch.kernel, launch.phase, launch.after) for launch in segment.launches], names


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: (Stack(), torch.randn(5, 8)), {}),
        (lambda: (Stack(keeps=range(11)), torch.randn(5, 8)), {"dynamic": True}),
        (lambda: (Stack().bfloat16(), torch.randn(5, 8).bfloat16()), {"freeze": True}),
        (llama, {}),
    ],
)
@torch.no_grad()
def test_the_plan_is_that_of_the_whole_graph(make, settings, monkeypatch):
    model, x = make()
    once = Compiled(model, **settings).check(x)
    assert once.compilations[0].repeats.left_out >= 4
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "find_repeats", lambda *_: None)
    assert outline(once) == outline(Compiled(model, **settings).check(x))


@pytest.mark.parametrize(
    "settings",
    [
        {"between": lambda x, number: x * (0.5 if number == 6 else 0.75)},
        {"between": lambda x, number: x.clamp(min=-0.0 if number == 5 else 0.0)},
        {"between": lambda x, number: x.roll(number % 2 + 1, 0), "depth": 19},
        {"between": lambda x, number: x + torch.arange(8.0).roll(number) / 9},
        {"between": lambda x, number: x + torch.linalg.inv(x.t() @ x + torch.eye(8))[0]},
        {"keeps": [5]},
        {"keeps": [0, 1, 2, 3, 9]},
    ],
)
@torch.no_grad()
def test_blocks_that_only_look_alike(settings):
    Compiled(Stack(**settings)).check(torch.randn(5, 8))


@pytest.mark.parametrize(
    ("update", "use"),
    [
        (lambda b: b * 0.9, lambda b: 1),
        (lambda b: (b * 3).softmax(-1), lambda b: 1),
        (lambda b: nn.functional.pad(b, (1, -1)), lambda b: b[0, 0] + 1),
        (lambda b: b.t(), lambda b: b.diagonal()),
        (lambda b: b.add_(1), lambda b: 1),
        (lambda b: b.tanh() @ b, lambda b: b[0]),
    ],
)
@torch.no_grad()
def test_a_value_that_is_carried_beside_the_blocks(update, use):
    layers = Stack().layers

    def run(x, b):
        for layer in layers:
            x, b = x + layer(x) * use(b), update(b)
        return x, b + 1

    Compiled(run).check(torch.randn(5, 8), torch.randn(8, 8) / 4)


@pytest.mark.parametrize("order", [[0, 1] * 6, [*range(6), 2, *range(7, 11)], [*range(11), 0], [0] * 11])
@torch.no_grad()
def test_blocks_that_share_weights(order):
    model = Stack()
    model.layers = nn.ModuleList(model.layers[number] for number in order)
    Compiled(model).check(torch.randn(5, 8))


def test_training_and_export(tmp_path):
    model, x = Stack(), torch.randn(5, 8)
    assert Compiled(model).check(x).compilations[0].repeats
    export(model, (x,), tmp_path / "model.kiln")
    assert_close(load(tmp_path / "model.kiln")(x)[0], model(x)[0].detach())
