"""The check mode finds faults that are really planted, and stays quiet about rounding and randomness."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchkiln.torch_ext import CheckError, compiler, explain
from torchkiln.torch_ext.graph import pipeline
from torchkiln.torch_ext.lowering.table import LOWERINGS
from torchkiln.torch_ext.probes.comparison import difference

aten = torch.ops.aten


def checked(function, **settings):
    return torch.compile(function, backend="kiln", options={"check": True}, **settings)


def layers(x, w):
    hidden = (x @ w).relu()
    wave = (hidden @ w).sin()
    return (wave @ w).sin() @ w


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_wrong_lowering_is_blamed_on_the_first_kernel_that_uses_it(monkeypatch, dynamic):
    monkeypatch.setitem(LOWERINGS, aten.sin.default, LOWERINGS[aten.cos.default])
    with pytest.raises(CheckError) as caught:
        checked(layers, dynamic=dynamic)(torch.randn(5, 8), torch.randn(8, 8))
    for fact in (
        r"^Kernel matmul_\w+ differs from eager. It is launch 2 of 4 in the inference graph",
        r"operators +mm, sin\n",
        r"result +sin, the float32\[\w+, \w+\] from aten.sin.default",
        r"40 of 40 elements differ; the worst, at \[\d, \d\], is \S+ where eager has \S+ \(off by 1\.\d+\)",
        r"test_check.py:\d+: wave = \(hidden @ w\).sin\(\)",
    ):
        assert re.search(fact, str(caught.value)), caught.value


def test_a_small_error_in_the_cpp_is_found_on_whichever_call_shows_it(monkeypatch):
    def emit_wrongly(*args):
        source = emit_kernel(*args)
        text = re.sub(r"= ((?:kiln::)?tanh\(\w+\));", r"= \1 * 1.001f;", source.text)
        assert text != source.text
        return dataclasses.replace(source, text=text)

    emit_kernel = compiler.emit_cpp
    monkeypatch.setattr(compiler, "emit_cpp", emit_wrongly)
    compiled = checked(lambda x: x.tanh())
    assert compiled(torch.zeros(64)).eq(0).all()
    with pytest.raises(CheckError, match=r"1 of 64 elements differ; the worst, at \[7\]"):
        compiled(torch.eye(64)[7].clone())


def test_a_wrong_backward_kernel(monkeypatch):
    lowering = LOWERINGS[aten.tanh_backward.default]
    monkeypatch.setitem(LOWERINGS, aten.sigmoid_backward.default, lowering)
    y = checked(lambda x: x.sigmoid())(torch.randn(9, requires_grad=True))
    with pytest.raises(CheckError, match=r"(?s)backward graph.*sigmoid_backward"):
        y.sum().backward()


def test_a_wrong_write_to_an_input_and_a_wrong_tie(monkeypatch):
    monkeypatch.setitem(LOWERINGS, aten.sin.default, LOWERINGS[aten.cos.default])
    monkeypatch.setitem(LOWERINGS, aten.gt.Scalar, LOWERINGS[aten.ge.Scalar])
    with pytest.raises(CheckError, match="sin"):
        checked(lambda x: x.sin_().shape)(torch.randn(9))
    with pytest.raises(CheckError, match="is True where eager has False"):
        checked(lambda x: x > 2)(torch.arange(9.0))


@pytest.mark.parametrize(("victim", "training"), [(aten.sin.default, False), (aten.cos.default, True)])
def test_a_wrong_pass_is_named(monkeypatch, victim, training):
    """In training it spoils only the gradient, and before the graph is cut in two."""

    def spoil(editor):
        for node in editor.module.graph.find_nodes(op="call_function", target=victim):
            node.target = aten.tanh.default
            editor.rewrites["spoil"] += 1

    monkeypatch.setattr(pipeline, "PASSES", [*pipeline.PASSES[:2], spoil, *pipeline.PASSES[2:]])
    compiled = checked(lambda x: (x * 1).sin() + x.exp() + x.exp(), dynamic=True)
    with pytest.raises(CheckError, match=f"The pass spoil changes what the {'joint' if training else 'inference'} "):
        compiled(torch.randn(4, 6, requires_grad=training))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_with_dropout_masks_and_statistics_passes_and_is_unchanged(dtype):
    def run(options):
        torch.manual_seed(0)
        # The gradient of a bias before batch norm is zero but for rounding.
        model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 5))
        compiled = torch.compile(model.to(dtype), backend="kiln", options=options)
        loss = F.cross_entropy(compiled(torch.randn(48, 16).to(dtype)), torch.randint(5, (48,)))
        loss.mul(1000).backward()
        return loss, [each.grad for each in model.parameters()], list(model.buffers()), torch.get_rng_state()

    torch.testing.assert_close(run({"check": True}), run({}), rtol=0, atol=0)


def test_rounding_is_no_fault():
    def delicate(x, half, edge):
        centred = (x - x.mean()).sum()
        overflowing = half * 1000 * 1000 / 4000
        return centred, overflowing, (half + 100) - 100, edge.log().exp().floor(), edge.sqrt().square() > edge

    inputs = torch.randn(50_000) * 100 + 1000, torch.randn(999).half(), torch.arange(1.0, 2000)
    assert not all(map(torch.equal, checked(delicate)(*inputs), delicate(*inputs)))


def test_errors_do_not_add_up_through_a_chaotic_model():
    def chaotic(x, w):
        for _ in range(30):
            x = (x @ w).sin()
        return x

    x, w = torch.randn(4, 32), torch.randn(32, 32)
    assert (checked(chaotic)(x, w) - chaotic(x, w)).abs().max() > 0.1


def test_writes_draws_and_calls_left_to_aten_pass():
    def busy(x, y, z):
        old = x.exp()
        x.mul_(2)
        y[1:, ::2].add_(old[1:, ::2].svd().U)
        noise = torch.rand_like(z) + torch.empty_like(z).fill_(1)
        return old + x + y, torch.cat([z.t(), noise.t()]).reshape(-1), F.dropout(z, 0.5), z.add_(1)

    x, y, z = (torch.randn(4, 6) for _ in range(3))
    doubled = x * 2
    assert explain(busy, x, y, z, options={"check": True}).fallbacks
    assert torch.equal(x, doubled)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ([1.0, torch.nan], [1.0, 2.0]),
        ([1.0, 2.0], [1.0, torch.inf]),
        ([-3e38, 2.0], [-3e38, 2.1]),
        ([2**60], [2**60 + 1]),
    ],
)
def test_differences_that_a_tolerance_could_hide(mine, theirs):
    mine, theirs = torch.tensor(mine), torch.tensor(theirs)
    assert difference(mine, theirs, lambda trial: theirs).startswith("1 of")
    assert difference(mine, mine.clone(), lambda trial: mine) is None


def test_the_option_takes_a_boolean():
    with pytest.raises(TypeError, match="True or False"):
        explain(torch.sin, torch.ones(2), options={"check": "no"})
