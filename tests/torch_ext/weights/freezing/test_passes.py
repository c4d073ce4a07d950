"""The passes for inference, through the whole compiler."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ...harness import Compiled, check

pytestmark = pytest.mark.slow


class Using(nn.Module):
    """Calls a function with some layers or weights of its own."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.names = function, [f"part{number}" for number in range(len(parts))]
        for name, part in zip(self.names, parts):
            setattr(self, name, nn.Parameter(part) if torch.is_tensor(part) else part)
        self.eval()

    def forward(self, *args):
        return self.function(*args, *(getattr(self, name) for name in self.names))


def norm(kind, channels, **settings):
    layer = kind(channels, **settings)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 2)
    return layer.eval()


def rewrites(compiled, name):
    return sum(record.rewrites.get(name, 0) for each in compiled.compilations for record in each.history.passes)


def routines(compiled):
    return [kernel.name.rsplit("_", 1)[0] for kernel in compiled.report.kernels]


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def test_norms_and_scales_fold_into_the_layer_before():
    def function(x, conv, conv_norm, gain, linear, linear_norm, other, gamma):
        pooled = (conv_norm(conv(x)) * gain / 3 - 0.5).relu().mean((2, 3))
        return other(linear_norm(linear(pooled)).view(2, 2, 24)) * gamma + gamma

    parts = nn.Conv2d(8, 16, 3, bias=False), norm(nn.BatchNorm2d, 16), torch.randn(16, 1, 1), nn.Linear(16, 24)
    model = Using(function, *parts, norm(nn.BatchNorm1d, 24, affine=False), nn.Linear(24, 20), torch.randn(20))
    compiled = check(model, channels_last(4, 8, 6, 6), freeze=True)
    assert (rewrites(compiled, "fold_batch_norm"), rewrites(compiled, "fold_arithmetic")) == (2, 5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, linear, scale: ((y := linear(x)) * scale, y),
        lambda x, linear, scale: linear(x) * scale[:, None],
        lambda x, linear, scale: linear(x) * x[0],
        lambda x, linear, scale: linear(x).view(16, 2, 8) * scale[:8],
        lambda x, linear, scale: scale / linear(x).abs().add(1),
        lambda x, linear, scale: torch.add(linear(x), scale, alpha=3),
        lambda x, linear, scale: (linear(x) * scale.double()).float(),
        lambda x, linear, scale: linear(x) * scale.view(1, 1, 16),
    ],
    ids=["shared", "by row", "not frozen", "regrouped", "divisor", "alpha", "wider", "higher rank"],
)
def test_what_is_no_scale_of_each_channel_stays(function):
    compiled = check(Using(function, nn.Linear(16, 16), torch.randn(16)), torch.randn(16, 16), freeze=True)
    assert not rewrites(compiled, "fold_arithmetic")


@pytest.mark.parametrize("dynamic", [False, True])
def test_query_key_and_value_become_one_product(dynamic):
    def attend(x, *projections):
        return F.scaled_dot_product_attention(*(each(x).unflatten(2, (2, 16)).transpose(1, 2) for each in projections))

    compiled = check(
        Using(attend, *(nn.Linear(32, 32) for _ in range(3))), torch.randn(3, 9, 32), freeze=True, dynamic=dynamic
    )
    assert routines(compiled)[:2] == ["gemm_float32", "attention"]


def test_torchs_own_encoder_layer_is_packed():
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval()
    assert routines(check(layer, torch.randn(2, 9, 32), freeze=True)).count("gemm_float32") == 4


def test_siblings_with_epilogues_stay_apart():
    model = Using(lambda x, gate, up: F.silu(gate(x)) * up(x), nn.Linear(16, 32), nn.Linear(16, 32))
    assert routines(check(model, torch.randn(9, 16), freeze=True)) == ["gemm_float32"] * 2


LAYERS = {
    "1 x 1": (lambda: nn.Conv2d(24, 40, 1), "gemm_float32"),
    "strided": (lambda: nn.Conv2d(24, 32, 3, 2, 1), "gemm_float32"),
    "dilated": (lambda: nn.Conv2d(24, 32, (3, 2), 1, (2, 0), 2), "gemm_float32"),
    "grouped": (lambda: nn.Conv2d(24, 64, 3, groups=2), "gemm_float32"),
    "depthwise": (lambda: nn.Conv2d(24, 24, 5, 2, 2, groups=24), "packed_depthwise"),
    "3 x 3": (lambda: nn.Conv2d(24, 48, 3, padding=1), "winograd"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_convolution_is_one_kernel_with_its_epilogue_at_any_size(name):
    make, routine = LAYERS[name]
    compiled = Compiled(Using(lambda x, conv: F.hardswish(conv(x)), make()), freeze=True, dynamic=True)
    for shape in (2, 24, 20, 18), (3, 24, 11, 33):
        compiled.check(channels_last(*shape))
    assert routines(compiled) == [routine]


def test_one_dimensional_convolutions():
    model = nn.Sequential(nn.Conv1d(32, 64, 5, 2, 2), nn.GELU(), nn.Conv1d(64, 64, 7, groups=64), nn.Conv1d(64, 48, 1))
    found = routines(check(model, torch.randn(2, 32, 50), freeze=True))
    assert (found.count("gemm_float32"), found.count("packed_depthwise")) == (2, 1)


def random_transposed(choose, rank):
    """With the sides of an image for it."""
    kernel, stride, padding, sides = (
        [choose.randint(*span) for _ in range(rank)] for span in ((1, 5), (1, 3), (0, 2), (5, 7))
    )
    extra = [choose.randrange(each) for each in stride]
    kind = nn.ConvTranspose1d if rank == 1 else nn.ConvTranspose2d
    return kind(16, choose.randint(5, 20), kernel, stride, padding, extra, bias=choose.random() < 0.5), sides


@pytest.mark.parametrize("dynamic", [False, True])
def test_transposed_convolutions_become_packed_layers(dynamic):
    choose = random.Random(dynamic)
    layers, sides = zip(*(random_transposed(choose, rank) for rank in (1, 2, 2, 2)))
    model = Using(lambda *given: [layer(x).relu() for x, layer in zip(given[:4], given[4:])], *layers)
    compiled = Compiled(model, freeze=True, dynamic=dynamic)
    for growth in range(1 + dynamic):
        compiled.check(*(torch.randn(2 + growth, 16, *(side + growth for side in each)) for each in sides))
    assert rewrites(compiled, "untranspose") == 4 and not compiled.fallbacks


def test_a_transposed_convolution_of_stride_one_is_an_ordinary_one():
    model = nn.Sequential(nn.ConvTranspose2d(24, 32, 3, padding=1), norm(nn.BatchNorm2d, 32), nn.ReLU())
    assert routines(check(model, channels_last(2, 24, 20, 18), freeze=True)) == ["winograd"]


def test_convolutions_whose_settings_are_symbolic():
    def function(x, up, weight):
        rest = x.shape[2] % 2
        return up(x, output_size=[2 * x.shape[2] - rest, 2 * x.shape[3]]), F.conv2d(x, weight, padding=rest)

    model = Using(function, nn.ConvTranspose2d(16, 8, 3, 2, 1), torch.randn(16, 16, 3, 3))
    compiled = Compiled(model, freeze=True, dynamic=True)
    for sides in (5, 6), (8, 4):
        compiled.check(torch.randn(2, 16, *sides))


@pytest.mark.parametrize("settings", [{"bidirectional": True, "batch_first": True}, {"num_layers": 2, "bias": False}])
def test_an_lstm_is_unrolled_and_packs_each_weight_once(settings):
    model = Using(lambda x, hidden, cell, lstm: lstm(x, (hidden, cell)), nn.LSTM(10, 8, **settings))
    with torch._dynamo.config.patch(allow_rnn=True):
        compiled = check(model, torch.randn(3, 3, 10), torch.randn(2, 3, 8), torch.randn(2, 3, 8), freeze=True)
    [compilation] = compiled.compilations
    assert sum(node.meta["val"].ndim == 4 for node in compilation.prologue.results) == 4


def test_an_lstm_takes_an_empty_batch():
    with torch._dynamo.config.patch(allow_rnn=True):
        assert Compiled(nn.LSTM(3, 4).eval(), freeze=True)(torch.randn(2, 0, 3))[0].shape == (2, 0, 4)


def test_a_network_converts_its_layout_only_at_its_ends():
    def function(x, stem, branch, depthwise, head):
        x = F.max_pool2d(stem(x).relu(), 2)
        return head(torch.cat([depthwise(branch(x) + x), x], 1))

    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 3, 1, 1, groups=32)
    compiled = check(Using(function, *layers, nn.Conv2d(64, 64, 1)), torch.randn(1, 3, 30, 30), freeze=True)
    found = routines(compiled)
    assert "convolution" not in found[:-1] and len(found) <= 8


def test_few_channels_stay_first_where_converting_would_not_pay():
    assert routines(check(nn.Conv2d(2, 2, 3), torch.randn(1, 2, 64, 64), freeze=True)) == ["convolution"]


def test_live_weights_are_packed_on_each_call_where_that_pays():
    model, x = nn.Conv2d(64, 64, 3, padding=1, groups=64), channels_last(2, 64, 28, 28)
    compiled = check(model, x)
    assert routines(compiled)[-1] == "packed_depthwise"
    model.weight.data.neg_()
    compiled.check(x)


def test_without_winograd_a_nan_spreads_as_in_eager():
    x = channels_last(1, 32, 16, 16)
    x[0, 3, 5, 6] = torch.nan
    assert "winograd" not in routines(check(nn.Conv2d(32, 32, 3), x, freeze=True, disable=["winograd"]))


def test_lookups_with_their_slices_masks_pooling_and_concatenation_are_one_kernel():
    def fields(ids, bags, history, weights, *tables):
        parts = [table(ids[:, n]) for n, table in enumerate(tables[:26])]
        parts += [table(bags[:, n]) for n, table in enumerate(tables[26:29])]
        parts.append(tables[29](bags[:, 3], per_sample_weights=weights))
        mask = (history > 20).float()[..., None]
        return torch.cat([*parts, (tables[30](history) * mask).sum(1) / mask.sum(1).clamp(min=1)], 1)

    pooled = (
        nn.EmbeddingBag(50, 16, mode=m, padding_idx=p)
        for m, p in [("mean", 0), ("mean", None), ("sum", 3), ("sum", None)]
    )
    model = Using(fields, *(nn.Embedding(50, 16) for _ in range(26)), *pooled, nn.Embedding(50, 16))
    ids, bags, history = torch.randint(50, (40, 26)), torch.randint(4, (40, 4, 5)), torch.randint(50, (40, 9))
    bags[0] = 0
    compiled = check(model, ids, bags, history, weights := torch.randn(40, 5))
    assert routines(compiled) == ["loops"]
    bags[7, 1, 2] = 50
    with pytest.raises((IndexError, RuntimeError)):
        compiled(ids, bags, history, weights)


@pytest.mark.parametrize(("mode", "has_end"), [("sum", False), ("mean", False), ("mean", True)])
def test_bags_of_differing_lengths(mode, has_end):
    bag = nn.EmbeddingBag(50, 20, mode=mode, include_last_offset=has_end)
    ids, offsets = torch.randint(50, (30,)), torch.tensor([0, 3, 3, 17, 30])
    compiled = check(bag, ids, offsets)
    for spoiled in [1, 3, 3, 17, 30], [0, 9, 3, 17, 30], [0, 3, 3, 17, 31]:
        with pytest.raises((IndexError, RuntimeError)):
            compiled(ids, torch.tensor(spoiled))
    with pytest.raises((IndexError, RuntimeError)):
        compiled(ids - 50, offsets)
