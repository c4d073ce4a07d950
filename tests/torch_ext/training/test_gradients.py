"""Backward graphs in generated code, and what the forward graph keeps for them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import accuracy, workloads
from benchmarks.operators import computing_operators
from torchkiln.torch_ext.graph.primitives import kiln

from ..harness import Compiled, assert_close, check, trainable
from ..tensors import NAN, finite

TARGETS = torch.tensor([3, 0, -100, 6, 6])


LAYERS = {
    "activations": (
        lambda x: [f(x) for f in (F.relu, F.gelu, F.silu, F.mish, F.hardswish, F.elu, torch.tanh)],
        (5, 37),
    ),
    "norms": (
        lambda x: (F.layer_norm(x, [11], x[0, 0, 0]), F.group_norm(x, 3), F.rms_norm(x, [13, 11])),
        (2, 6, 13, 11),
    ),
    "softmax": (lambda x: (x.softmax(0), x.log_softmax(1)), (9, 37)),
    "cross-entropy": (
        lambda x: (
            F.cross_entropy(x, TARGETS),
            F.cross_entropy(x, TARGETS, x[0].detach().abs(), reduction="none"),
            F.cross_entropy(x, TARGETS, label_smoothing=0.1, reduction="sum"),
        ),
        (5, 19),
    ),
    "embedding": (lambda table: F.embedding(TARGETS.abs() % 7, table, padding_idx=3), (7, 19)),
    "max pooling": (
        lambda x: (F.max_pool2d(x.relu(), 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, dilation=2)),
        (2, 3, 14, 38),
    ),
    "average pooling": (lambda x: (F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, (5, 23))), (2, 3, 13, 38)),
    "adaptive max pooling": (lambda x: F.adaptive_max_pool2d(x, (4, 17)), (2, 3, 13, 38)),
    "interpolation": (
        lambda x: [F.interpolate(x, scale_factor=2.5, mode=mode) for mode in ("nearest", "bilinear")],
        (1, 3, 6, 9),
    ),
    "padding": (
        lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")],
        (2, 3, 6, 9),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    function, shape = LAYERS[name]
    check(function, trainable(*shape))


def test_pooling_after_relu_with_nan_ties_and_channels_last():
    x = finite(2, 5, 8, 8).round()
    x[0, 0, 2:4, 2] = NAN
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    check(lambda x: F.max_pool2d(x.relu(), 3, 2, 1) + 0, x)


def test_batch_norm_keeps_eagers_running_statistics():
    mine, theirs, x = nn.BatchNorm2d(6), nn.BatchNorm2d(6), trainable(40, 6, 13, 20)
    compiled = Compiled(mine)
    for scale in 1, 3:
        assert_close(compiled(x * scale + 100), theirs(x * scale + 100))
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict())
    assert not compiled.fallbacks


def saved_bytes(function, *args):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        function(*args)
    return sum(sizes)


@pytest.mark.parametrize("function", [lambda x: F.dropout(x, 0.3) + 1, lambda x: (x * 2).relu().sum()])
def test_a_mask_is_saved_as_bits(function):
    x = trainable(32, 128)
    assert saved_bytes(Compiled(function), x) == x.numel() // 8


def test_an_empty_mask():
    check(torch.minimum, trainable(12, 0, 64), trainable())


def test_max_pooling_saves_a_byte_for_each_window():
    x = trainable(2, 4, 16, 16)
    assert saved_bytes(Compiled(lambda x: F.max_pool2d((x + 1).relu(), 2)), x) == x.numel() // 4


def test_cheap_values_are_computed_again_instead_of_saved():
    x = trainable(32, 128)
    assert saved_bytes(Compiled(lambda x: x.cos().cos().cos().sum()), x) == x.nbytes


@pytest.mark.parametrize("shape", [(300, 1000), (7, 77), (3, 5, 9), (2001, 259)])
@pytest.mark.parametrize("transposed", [False, True])
def test_dropout_scales_and_masks_the_gradient_as_it_did_the_value(shape, transposed):
    x = (torch.ones(shape).mT if transposed else torch.ones(shape)).requires_grad_()
    compiled = Compiled(lambda x: F.dropout(x, 0.25))
    y = compiled(x)
    assert y.stride() == x.stride()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs((y == 0).float().mean() - 0.25) < 2 / x.numel() ** 0.5
    assert not compiled.fallbacks


def test_dropout_follows_the_seed_and_each_draw_is_its_own():
    compiled, x = Compiled(lambda x: (F.dropout(x), F.dropout(x))), torch.ones(100, 100)
    torch.manual_seed(3)
    (first, second), (third, _) = compiled(x), compiled(x)
    torch.manual_seed(3)
    assert torch.equal(compiled(x)[0], first)
    correlations = torch.corrcoef(torch.stack([first, second, third, first.roll(1), first.roll(100)]).flatten(1))
    assert (correlations - torch.eye(5)).abs().max() < 0.04


def test_our_own_operators_agree_with_their_definitions():
    def program(seed, x):
        bits = kiln.pack_mask(x > 0, [5, 9])
        taps = kiln.max_pool_taps(x, F.max_pool2d(x, 3, 2, 1), [3, 3], [2, 2], [1, 1], False)
        spread = kiln.max_pool_backward(x[..., :3, :5], taps, list(x.shape), False, [3, 3], [2, 2], [1, 1])
        return kiln.uniform(seed, [3, 37]), kiln.unpack_mask(bits, [5, 9]), taps, spread

    check(program, torch.tensor(-(2**61) + 12345), finite(2, 3, 5, 9))


@pytest.mark.parametrize("shape", [(3000, 49), (3, 70_001), (20_000, 5), (33, 67, 49)])
def test_threads_write_masks_whose_rows_share_bytes(shape, two_threads):
    def program(x, bias):
        return kiln.pack_mask(x > bias, list(shape))

    compiled = Compiled(program)
    for _ in range(10):
        arguments = torch.randn(shape), torch.randn(shape[-2], 1)
        assert torch.equal(kiln.unpack_mask(compiled(*arguments), list(shape)), torch.gt(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("name", workloads.TRAINING)
def test_a_training_workload_matches_eager_and_leaves_only_the_seeds_to_aten(name):
    model, args = workloads.build(name)
    steady = accuracy.without_dropout(model)
    assert accuracy.training_error(torch.compile(steady, backend="kiln"), steady, args) <= 1e-4
    torch.compiler.reset()  # Or Dynamo would see the dropout rate change, and read it from a tensor in each call.
    compiled, one = torch.compile(model, backend="kiln"), torch.ones(())
    compiled(*args).backward()
    assert computing_operators(lambda: compiled(*args).backward(one)) in ({}, {"aten::randint": 1})
