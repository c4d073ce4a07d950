"""Each family of lowerings against eager, on odd sizes and special values."""

import pytest
import torch
import torch.nn.functional as F

from ..harness import check
from ..tensors import finite, floats, integers

X, Y, CUBE = floats(7, 19), floats(19, 7).t().flip(0), finite(3, 5, 21)
IMAGES = finite(2, 6, 13, 11)
IDS = torch.tensor([[3, 0, 6], [6, 6, 1]])


def each(*names):
    return lambda *args: [getattr(torch, name)(*args) for name in names]


EXACT = {
    "arithmetic": (each("add", "sub", "mul", "div"), X, Y),
    "half_and_rank_0": (lambda x, s: (x * s, x / s), (CUBE * 1e-3).half(), torch.tensor(1e5)),
    "signs": (torch.copysign, X, X.flip(0)),
    "rounding": (each("neg", "abs", "floor", "ceil", "trunc", "round", "sign", "relu"), X * 3),
    "comparison": (each("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_xor"), X, Y),
    "classes": (each("isnan", "isinf", "signbit", "logical_not"), X),
    "bits": (each("bitwise_and", "bitwise_or", "bitwise_xor", "maximum"), integers(5, 9), integers(9)),
    "broadcasting": (lambda x, y: x[:, None] * y[None, :3, :1] + 2, X, Y),
    "choosing": (lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(y < 0, -1), x.clamp(-1, 0.5)), X, Y),
    "views": (lambda x: (x.permute(2, 0, 1).reshape(7, -1)[1::2].t() + 1, x.unfold(2, 5, 3) * 2), CUBE),
    "pieces": (lambda x: [part + 1 for part in (*x.split([2, 19], -1), *x.unbind(0), x.diagonal(1, 1, 2))], CUBE),
    "moves": (lambda x: (x.flip(0, 2), x.roll((1, -4), (1, 2)), x.repeat(2, 1, 2), x.tril(2), x.triu(-1)), CUBE),
    "joins": (lambda x, y: (torch.cat([x, y * 2, x[:, :3]], 1), torch.stack([x, -y], -1)), X, Y),
    "pads": (lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate")], IMAGES),
    "creation": (lambda x: (x + torch.arange(19), torch.full_like(x, 2.5), torch.arange(3, 40, 4) * 2), X),
    "lookups": (lambda x, i: (F.embedding(i, x), x[i], x[:, i], x.gather(0, i), x.index_select(1, i[0])), X, IDS),
    "negative_indices": (lambda x, i: x[i - 7, i[0] * 2], X, IDS),
    "scatters": (lambda x, i: (x.scatter(0, i[:1], 2.0), x.index_put((i[0],), x[:3] * 2)), X, IDS),
    "running_extremes": (lambda x: (*x.cummax(1), *x.round().cummin(0), x.fmax(x.flip(0)), x.fmin(-x[0])), X),
    "sorts": (lambda x: (*x.round().sort(stable=True), *x.round().sort(dim=0, descending=True, stable=True)), X),
    "searches": (
        lambda x, s: (torch.bucketize(x, s), torch.searchsorted(s, x, right=True), torch.isin(x.round(), s)),
        X,
        torch.arange(-2.0, 3),
    ),
    "masked_writes": (lambda x, y: (x.masked_scatter(y > 0, y), x.diagonal_scatter(y[0, :6], -1)), X, Y),
    "other_max_pools": (
        lambda x: (*F.adaptive_max_pool2d(x, (5, 4), True), *F.max_pool3d(x.round() + 0, 3, 2, 1, return_indices=True)),
        IMAGES,
    ),
    "extremes": (lambda x: (x.amax(0), x.min(), *x.max(1), x.argmin(0), x.argmax(), (x > 1).any(1)), X),
    "max_pool": (
        lambda x: (F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)),
        IMAGES,
    ),
}

ROUNDED = {
    "elementary": (each("exp", "expm1", "log", "log1p", "log2", "sqrt", "rsqrt", "tanh", "sigmoid", "erf"), X),
    "doubles": (
        each("exp", "expm1", "log", "tanh", "sigmoid"),
        torch.cat([X.double(), X.double() * 300, (CUBE.double()[0, :, 2:] * 300).exp()]),
    ),
    "trigonometry": (each("sin", "cos", "tan", "atan", "sinh", "asinh"), CUBE),
    "powers": (lambda x: (x**2, x**5, x.abs() ** 1.7, 2**x, x**-2), CUBE),
    "activations": (lambda x: [f(x) for f in (F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.relu6)], CUBE),
    "sums": (lambda x: (x.sum(), x.sum(0), x.mean((0, 2)), x.prod(1), x.cumsum(2), x.cumprod(0)), CUBE),
    "moments": (lambda x: (x.var(1), x.std(), x.norm(dim=2), x.norm(1), x.logsumexp(1)), CUBE),
    "softmax": (lambda x: (x.softmax(0), x.softmax(2), x.log_softmax(1)), CUBE),
    "layer_norm": (lambda x, w: (F.layer_norm(x, [21], w, -w), F.layer_norm(x, [5, 21])), CUBE, finite(21)),
    "rms_norm": (lambda x, w: F.rms_norm(x, [21], w), CUBE, finite(21)),
    "channel_norms": (lambda x, w: (F.group_norm(x, 3, w, w), F.batch_norm(x, w, w.abs(), w)), IMAGES, finite(6)),
    "average_pool": (
        lambda x: (F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, (5, 4))),
        IMAGES,
    ),
    "colliding_scatters": (
        lambda x, i: (x.index_add(0, i[1], x[:3]), x.scatter_add(0, i, x), x.scatter_reduce(0, i, x, "amax")),
        finite(7, 19),
        IDS,
    ),
    "products": (lambda a, b: (a @ b, a[0] @ b[:, 0], a @ a.mT, F.linear(a, b.t(), b[0])), CUBE, finite(21, 34)),
    "convolutions": (
        lambda x, w: (F.conv2d(x, w, w[:, 0, 0, 0], 2, 1), F.conv2d(x, w[:6, :1], groups=6, dilation=2)),
        IMAGES,
        finite(10, 6, 3, 3),
    ),
    "convolution_1d": (lambda x, w: F.conv1d(x, w, padding=2), CUBE, finite(4, 5, 3)),
    "attention": (
        lambda q, m: [
            F.scaled_dot_product_attention(q, q * 2, q + 1, **settings)
            for settings in ({}, {"is_causal": True}, {"attn_mask": m > 0}, {"attn_mask": m[:1], "scale": 0.3})
        ],
        IMAGES,
        finite(13, 13),
    ),
    "grouped_attention": (lambda q: F.scaled_dot_product_attention(q, q[:, :2], q[:, 4:], enable_gqa=True), IMAGES),
}


@pytest.mark.parametrize("name", EXACT)
def test_bit_for_bit(name):
    check(*EXACT[name], exact=True)


@pytest.mark.parametrize("name", ROUNDED)
def test_up_to_rounding(name):
    check(*ROUNDED[name])


def test_other_operators_run_in_aten_between_generated_code():
    compiled = check(
        lambda x: (x * 2).kthvalue(4, 1, True).values.exp()[:, ::2].median(0).values + 1,
        CUBE,
        fallbacks=["kthvalue", "median"],
    )
    assert compiled.report.graphs[0].native_calls == 3


@pytest.mark.slow
@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_torchs_fused_encoder_layer(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = torch.nn.TransformerEncoderLayer(24, 4, 40, activation=activation, batch_first=True, norm_first=norm_first)
    for weight in layer.eval().parameters():
        weight += torch.randn_like(weight) * 0.1
    future, padding = torch.ones(9, 9).triu(1) > 0, torch.arange(9) >= torch.tensor([[9], [4], [0]])

    def with_each_mask(x):
        return layer(x), layer(x, future), layer(x, None, padding), layer(x, future, padding)

    check(with_each_mask, finite(3, 9, 24))


def test_integer_steps_are_left_to_eagers_rounding():
    check(lambda end: torch.linspace(4.3, end, 50, dtype=torch.int64), torch.tensor(50), fallbacks=["linspace"])


def test_channels_last_pooling_stays_in_one_native_call():
    images = IMAGES.contiguous(memory_format=torch.channels_last)
    assert check(lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(), images).report.graphs[0].native_calls == 1
