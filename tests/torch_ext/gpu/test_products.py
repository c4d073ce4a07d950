"""Products, convolutions and attention: our own kernels, and the libraries that they compete with."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torchkiln.torch_ext.runtime.gpu import products
from torchkiln.torch_ext.runtime.gpu.records import Product

from ..generation.test_operators import LAYERS, attention_case
from ..harness import Compiled, check

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _exact_inference():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(device, dtype)


@pytest.fixture(params=["library", "tiles"])
def mode(request, monkeypatch):
    """The interpreter has no clock, and runs our tiles under max-autotune alone."""
    place = int(request.param == "tiles")
    monkeypatch.setattr(products, "choose", lambda _, candidates, seconds: list(candidates.values())[place])
    return ["default", "max-autotune"][place]


def kernels(compiled):
    return [kernel for each in compiled.compilations for kernel in each.plan.gpu_kernels.values()]


@pytest.mark.parametrize(("rows", "dtype"), [(70, torch.float32), (520, torch.float32), (70, torch.bfloat16)])
def test_a_product_takes_its_epilogue(rows, dtype, mode, randn):
    def function(x, w, bias, residual):
        return F.gelu(F.linear(x, w, bias)) + residual

    arguments = (randn(*shape, dtype=dtype) / 3 for shape in ((rows, 50), (90, 50), (90,), (rows, 90)))
    [product] = kernels(check(function, *arguments, mode=mode))
    assert "normal_cdf" in product.fused.source and "normal_cdf" in product.finish.source
    assert bool(product.pack) == (rows == 520)


def test_batched_products_of_any_size(mode, randn):
    compiled = Compiled(lambda a, b: (a @ b.mT).relu(), mode=mode, dynamic=True)
    compiled.check(randn(3, 20, 37), randn(3, 45, 37)).check(randn(2, 70, 16), randn(2, 5, 16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_rows_are_multiplied_one_by_one(dtype, mode, randn):
    x, w = randn(2, 1100, dtype=dtype) / 8, randn(1100, 13, dtype=dtype) / 4
    check(lambda x, w, v: (x @ w).tanh() + F.linear(x, v), x, w, w.t().contiguous(), mode=mode)


def test_a_deep_product_is_split_along_its_depth(mode, randn):
    compiled = check(lambda x, y: x.t() @ y, randn(2048, 10), randn(2048, 24), mode=mode)
    assert [each.routine for each in kernels(compiled) if isinstance(each, Product)] == ["bmm"]


@pytest.mark.parametrize("rows", [40, 512])
def test_float32_keeps_every_bit(rows, mode, randn, device):
    compiled, x = Compiled(torch.mm, mode=mode), randn(rows, 48) * (randn(rows, 48) * 10).exp()
    order = torch.randperm(48, device=device)
    assert torch.equal(compiled(x, torch.eye(48, device=device)[:, order]), x[:, order])
    counts, others = (randn(*shape).mul(250).round() for shape in ((rows, 48), (48, 48)))
    assert torch.equal(compiled(counts, others).double(), counts.double() @ others.double())


def test_float32_is_as_accurate_as_eager(mode, randn):
    x, w = randn(64, 1500).abs(), randn(1500, 48).abs()  # Sums of one sign would show a truncating accumulator.
    exact = x.double() @ w.double()
    ours, eagers = ((result - exact).norm() for result in (Compiled(torch.mm, mode=mode)(x, w), x @ w))
    assert ours < 1.5 * eagers + 2e-7 * exact.norm()


@pytest.mark.parametrize("copies", [1, 64])
def test_products_of_extreme_values(copies, mode, device):
    largest = torch.finfo().max
    values = torch.tensor([0, 1, -0.3, 1e-20, 3e25, largest, -largest, torch.inf, -torch.inf, torch.nan], device=device)
    x, w = F.pad(values.repeat(copies)[:, None], (0, 1)), F.pad(values[None], (0, 0, 0, 1))
    expected = values.repeat(copies)[:, None] * values
    torch.testing.assert_close(Compiled(torch.mm, mode=mode)(x, w), expected, rtol=3e-7, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "layer", "dtype"),
    [
        ((2, 3, 13, 11), lambda: nn.Conv2d(3, 20, (5, 3), (2, 1), (2, 0)), torch.float32),
        ((2, 16, 7, 9), lambda: nn.Conv2d(16, 24, 3, padding=2, dilation=2), torch.bfloat16),
        ((3, 24, 1, 1), lambda: nn.Conv2d(24, 8, 1, bias=False), torch.float16),
        ((1, 8, 6, 6), lambda: nn.Conv2d(8, 1, 1, 2, 1), torch.float32),
        ((2, 5, 30), lambda: nn.Conv1d(5, 7, 4, 3, 1), torch.float32),
    ],
)
def test_a_convolution_is_an_implicit_gemm(shape, layer, dtype, mode, randn, device):
    compiled = check(nn.Sequential(layer(), nn.SiLU()).to(device, dtype), randn(*shape, dtype=dtype), mode=mode)
    assert not compiled.fallbacks and any(isinstance(each, Product) for each in kernels(compiled))


def test_a_residual_block_is_one_kernel_for_each_convolution(mode, randn, device):
    def unit(size, groups=1):
        return nn.Conv2d(8, 8, size, padding="same", groups=groups), nn.BatchNorm2d(8), nn.ReLU()

    block = nn.Sequential(*unit(3), *unit(5, groups=8), *unit(1)).to(device).eval()
    compiled = Compiled(lambda x: x + block(x), mode=mode, dynamic=True)
    for shape in (2, 8, 6, 7), (3, 8, 9, 4):
        compiled.check(randn(*shape).contiguous(memory_format=torch.channels_last))
    assert len(kernels(compiled)) <= 4 and not compiled.fallbacks  # One more turns the depthwise taps.


def test_grouped_convolutions_and_long_attention_go_to_the_libraries(randn):
    def function(images, filters):
        heads = F.conv2d(images, filters, padding=1, groups=2).flatten(2).transpose(1, 2).contiguous()[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads)

    compiled = check(function, randn(1, 4, 24, 24), randn(16, 2, 3, 3) / 5)
    assert len(compiled.left_to_gpu_libraries) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["causal", "masked", "one query"])
def test_attention_over_a_few_keys(kind, dtype, randn):
    def function(query, key, value, mask):
        heads = (each.transpose(1, 2) for each in (query, key, value))
        given = mask if kind == "masked" else None
        return F.scaled_dot_product_attention(*heads, given, is_causal=kind == "causal").transpose(1, 2).flatten(2) + 1

    lengths = 1 if kind == "one query" else 70, 70, 70
    mask = randn(2, 1, 70, 70) > -1
    assert not check(function, *(randn(2, n, 2, 24, dtype=dtype) for n in lengths), mask).fallbacks


@pytest.mark.parametrize("layer", LAYERS)
def test_paged_attention(layer, device):
    shapes = [(1, 200), (3, 14), (1, 0), (1, 126), (2, 0)]
    attend, (*given, cache, table) = attention_case(shapes, *layer, device=device)
    compiled, stored = Compiled(attend), cache.clone()
    torch.testing.assert_close(compiled(*given, cache, table), attend(*given, stored, table), atol=1e-5, rtol=1e-4)
    assert torch.equal(cache.nan_to_num(), stored.nan_to_num()) and not compiled.fallbacks
