"""Matrix products, convolutions and attention, with their gradients, through the whole compiler."""

import math

import pytest
import torch
import torch.nn.functional as F

from torchkiln.torch_ext import targets
from torchkiln.torch_ext.graph.primitives import kiln

from ..harness import Compiled, assert_close, check, trainable

pytestmark = pytest.mark.slow


def test_convolution_gradients():
    def convolutions(x, weight, bias, pointwise, depthwise):
        return (
            F.conv2d(x, weight, bias, padding=1),
            F.conv2d(x, weight[:, :3], None, padding=(4, 0), dilation=(1, 2), groups=2),
            F.conv2d(x, pointwise, padding=1),
            F.conv2d(x, depthwise, padding=2, groups=6),
        )

    weights = trainable(20, 6, 3, 3), trainable(20), trainable(7, 6, 1, 1), trainable(6, 1, 5, 5)
    check(convolutions, trainable(9, 6, 12, 13), *weights)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation", "groups"),
    [(3, 2, 1, 1, 1), (1, 2, 0, 1, 1), (4, 4, 0, 1, 2), ((5, 3), (3, 2), (1, 3), (1, 2), 4), (2, (3, 1), 0, 2, 1)],
)
def test_strided_convolution_gradients(kernel, stride, padding, dilation, groups):
    check(torch.nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups), trainable(2, 4, 14, 11))


def test_transposed_and_one_dimensional_convolutions():
    def convolutions(x, weight, bias):
        return (
            F.conv_transpose2d(x, weight, bias, stride=2, padding=1, output_padding=(1, 0), groups=2),
            F.conv_transpose1d(x[:, :, 0], weight[:, :, 0], dilation=2),
            F.conv1d(x[:, :3, 1], weight[:, :, 1], stride=2),
        )

    check(convolutions, trainable(2, 4, 5, 9), trainable(4, 3, 4, 4), trainable(6))


def test_only_wanted_convolution_gradients_are_computed():
    def convolutions(x, weight, fixed_x, fixed_weight):
        return F.conv2d(x, fixed_weight), F.conv2d(fixed_x, weight)

    x, weight = trainable(2, 3, 8, 8), trainable(5, 3, 3, 3)
    channels_last = torch.randn(x.shape).contiguous(memory_format=torch.channels_last)
    kinds = [
        kernel.kind for kernel in check(convolutions, x, weight, channels_last, weight.detach() + 1).report.kernels
    ]
    assert (kinds.count("convolution"), kinds.count("weight_gradient")) == (3, 1)


def test_convolution_gradients_of_changing_sizes():
    compiled = Compiled(torch.nn.Conv2d(3, 8, 3, stride=(2, 1), padding=1), dynamic=True)
    for shape in ((20, 3, 17, 14), (2, 3, 6, 5)):  # The second leaves some parts of the weight's gradient empty.
        compiled.check(trainable(*shape))
    assert len(compiled.compilations) == 2
    assert compiled.fallbacks == []


def test_attention_gradients():
    def attentions(query, key, value, mask):
        return (
            F.scaled_dot_product_attention(query, key, value, is_causal=True),
            F.scaled_dot_product_attention(query, key.detach(), value, mask, scale=0.3),
            F.scaled_dot_product_attention(query.detach(), key[:, :2], value[:, :2], enable_gqa=True),
        )

    mask = torch.randn(2, 1, 21, 30)
    mask[0, :, 3], mask[1, ..., 20:] = -math.inf, -math.inf
    check(attentions, trainable(2, 4, 21, 24), trainable(2, 4, 30, 24), trainable(2, 4, 30, 24), mask)


def test_attention_gradients_of_changing_sizes():
    def attention(packed):
        return F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True)

    compiled = Compiled(attention, dynamic=True).check(trainable(2, 9, 3, 4, 8)).check(trainable(5, 150, 3, 2, 20))
    assert compiled.fallbacks == []


@pytest.mark.parametrize(
    ("dtype", "given", "view"),
    [
        (torch.bfloat16, torch.bfloat16, lambda mask: mask),
        (torch.float16, torch.float16, lambda mask: mask[:, :, :1].expand(2, 16, 64, 64)),
        (torch.bfloat16, torch.bool, lambda mask: mask),
        (torch.float32, torch.bfloat16, lambda mask: mask.float()),
        (torch.float32, torch.float32, lambda mask: mask.mT),
    ],
    ids=["half", "expanded", "boolean", "widened", "transposed"],
)
def test_a_mask_is_not_copied_for_each_head(dtype, given, view):
    x, mask = torch.randn(2, 16, 64, 2).to(dtype), (torch.rand(2, 1, 64, 64) < 0.8).to(given)
    compiled = Compiled(lambda x, mask: F.scaled_dot_product_attention(x, x, x, view(mask))).check(x, mask)
    assert not compiled.fallbacks and compiled.report.graphs[0].arena_bytes < 4 * (4 * mask.numel())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    def layers(x, matrix, weight):
        return F.linear(x, matrix, matrix[0]), F.conv2d(x, weight), F.scaled_dot_product_attention(x, x, x)

    check(layers, *(trainable(*shape, dtype=dtype) for shape in ((2, 3, 9, 8), (8, 8), (5, 3, 3, 3))))


@pytest.mark.parametrize("is_native", [False, True])
def test_large_half_precision_products_stay_in_aten_where_it_has_instructions(monkeypatch, is_native):
    monkeypatch.setattr(targets, "_HALF_PRODUCTS", {"bfloat16": {"always"}} if is_native else {})
    monkeypatch.setattr(targets, "cpu_features", lambda real=targets.cpu_features: real() | {"always"})
    check(lambda a, b: a @ b, *torch.randn(2, 256, 256).bfloat16(), fallbacks=["mm"] * is_native)
    check(lambda a, b: a[:16] @ b, *torch.randn(2, 1024, 1024).bfloat16())  # It is bound by memory.


def test_half_precision_products_round_once():
    left, right = torch.randint(-9, 9, (2, 20, 300)).bfloat16()
    check(lambda a, b: a @ b.T, left, right, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.int8])
def test_small_products_of_any_type(dtype):
    def products(x, left, right):
        return left @ right, torch.addbmm(x, left, right, beta=2), torch.addr(x, left[0, :, 0], right[0, 0], alpha=3)

    check(products, *((9 * torch.randn(shape)).to(dtype) for shape in ((5, 7), (3, 5, 9), (3, 9, 7))))


def test_deep_products_with_a_small_result():
    def products(left, right):
        return left.mT @ right, left[0, :4096].T @ right[1, 4:4100]

    check(products, torch.randn(2, 8203, 5), torch.randn(2, 8203, 7))


def test_large_float64_products_stay_in_aten():
    check(torch.mm, *torch.randn(2, 64, 64, dtype=torch.float64), fallbacks=["mm"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_products_with_idle_experts(dtype):
    x, weight = torch.randn(70, 64).to(dtype), torch.randn(5, 48, 64).to(dtype)
    ends = torch.tensor([0, 1, 40, 40, 70], dtype=torch.int32)
    expected = torch.cat([rows @ each.T for rows, each in zip(x.tensor_split(ends[:-1].tolist()), weight)])
    compiled = Compiled(lambda x, weight, ends: kiln.grouped_mm(x, weight.mT, ends).relu())
    assert_close(compiled(x, weight, ends), expected.relu())
    assert not compiled.fallbacks
