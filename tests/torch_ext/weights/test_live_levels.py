"""Without `freeze`, a few rows meet low-bit weights as those are decoded, and the decoded matrix is never stored."""

import pytest
import torch
import torch.nn.functional as F

from torchkiln.torch_ext.weights.quantization.recipes import relative_error

from ..harness import Compiled

FILTERS = 70


def by_filter(levels, scales):
    return levels.to(scales.dtype) * scales[:, :1]


def in_groups(levels, scales):
    return ((levels.unflatten(1, (-1, 32)).to(scales.dtype) - 3) * scales[..., None]).flatten(1)


def from_nibbles(levels, scales):
    half = levels[:, : levels.shape[1] // 2]
    return in_groups(torch.stack([half & 15, half >> 4], -1).flatten(1), scales)


def operands(rows, depth, dtype=torch.float32):
    levels = torch.randint(-128, 128, (FILTERS, depth), dtype=torch.int8)
    floats = torch.randn(rows, depth), torch.rand(FILTERS, depth // 32) / 64, torch.randn(FILTERS)
    return levels, *(each.to(dtype) for each in floats)


def layer(decode):
    return lambda levels, x, scales, bias: F.linear(x, decode(levels, scales), bias).relu()


def is_fused(compiled):
    return any(record.rewrites.get("fuse_decoding") for each in compiled.compilations for record in each.history.passes)


@pytest.mark.parametrize(
    ("decode", "rows", "depth", "dtype"),
    [
        (by_filter, 1, 288, torch.bfloat16),
        (in_groups, 8, 288, torch.float32),
        (from_nibbles, 3, 320, torch.float16),
        (in_groups, 4, 14336, torch.bfloat16),
    ],
)
def test_the_matrix_is_not_stored(decode, rows, depth, dtype):
    given, compiled = operands(rows, depth, dtype), Compiled(layer(decode))
    for _ in range(2):
        exact = layer(decode)(given[0], *(each.double() for each in given[1:]))
        assert relative_error(actual := compiled(*given), exact) < max(torch.finfo(dtype).eps, 1e-6)
        given[0].bitwise_not_()
    assert actual.dtype == dtype and is_fused(compiled) and not compiled.fallbacks
    assert compiled.report.graphs[0].arena_bytes < FILTERS * depth * dtype.itemsize


def test_a_matrix_that_lies_by_input_channel():
    levels, x, scales, _ = operands(1, 288)
    compiled = Compiled(lambda levels, x, scales: x @ (levels.float() * scales))
    assert is_fused(compiled.check(levels.t().contiguous(), x, scales[:, 0] / 8))


def test_many_rows_or_an_unknown_number_keep_the_gemm():
    assert not is_fused(Compiled(layer(in_groups)).check(*operands(9, 288)))
    torch._dynamo.mark_dynamic((given := operands(2, 288))[1], 0)
    (compiled := Compiled(layer(in_groups), dynamic=None))(*given)
    assert not is_fused(compiled)


def test_a_matrix_with_another_reader_or_no_fewer_bytes_keeps_the_gemm():
    levels, x, scales, _ = operands(1, 288)
    twice = Compiled(lambda levels, x, scales: (F.linear(x, weight := in_groups(levels, scales)), weight))
    assert not is_fused(twice.check(levels, x, scales))
    assert not is_fused(Compiled(lambda weight, x: F.linear(x, weight.tanh())).check(torch.randn(FILTERS, 288), x))
