"""What ends up in one kernel, and what the cost model keeps apart."""

import pytest
import torch
import torch.nn.functional as F

from ..harness import check
from ..tensors import finite

X, Y, ROW, WEIGHT = finite(300, 70), finite(300, 70) * 2 + 1, finite(70), finite(70, 70)
TABLE, IDS = finite(50, 16), torch.arange(300 * 4).view(300, 4) * 7 % 50


def handwritten_softmax(x):
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


ONE_KERNEL = {
    "chain with broadcasts and views": (lambda x, r: ((x * r).t().tanh() + r[:, None]).reshape(7, 10, 300) * 2, X, ROW),
    "softmax": (lambda x, y: (x * 0.5 + y).softmax(-1) * 2, X, Y),
    "softmax by hand": (handwritten_softmax, X),
    "residual and layer norm": (lambda x, y, r: F.layer_norm(x + y, [70], r, r).relu(), X, Y, ROW),
    "RMS norm by hand": (lambda x, r: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * r, X, ROW),
    "several reductions over one read": (lambda x, y: ((x * y).sum(1), x.amax(1), (x + y).amin(1)), X, Y),
    "siblings": (lambda x: (x.sin(), x + 1, x.abs()), X),
    "concatenation in place": (lambda x, y: torch.cat([x.exp(), y * 2, x - y], 1), X, Y),
    "embeddings": (lambda t, i: torch.cat([F.embedding(i[:, k], t) * (k + 1) for k in range(4)], 1), TABLE, IDS),
    "matmul with bias, activation and residual": (lambda x, w, r, y: F.gelu(F.linear(x, w, r)) + y, X, WEIGHT, ROW, Y),
    "batched matmul": (lambda x: (x @ x.mT / 8).tanh(), X.view(10, 30, 70)),
    "attention": (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True) * 2, X.view(2, 3, 50, 70)),
    "attention between projections": (
        lambda x: F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).flatten(2) * 2,
        X.view(2, 50, 3, 70),
    ),
    "transpose": (lambda x, r: (x.permute(0, 2, 1) * 2 + r).contiguous(), finite(3, 70, 211), ROW),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1).relu() + x, X.view(1, 3, 100, 70), finite(3, 3, 3, 3)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_memory_between(name):
    report = check(*ONE_KERNEL[name]).report
    assert len(report.kernels) == 1, report
    assert report.graphs[0].arena_bytes == 0, report


def count(report, operator):
    return sum(kernel.loops.count(f" {operator}(") for kernel in report.kernels)


def test_a_shared_value_is_computed_once_in_a_kernel():
    assert count(check(handwritten_softmax, X).report, "exp") == 1


def test_dear_work_is_stored_for_two_kernels_and_cheap_work_is_repeated():
    def both_ways(shared):
        return lambda x: (shared(x).sum(0), shared(x).sum(1), shared(x).flip(0) + x)

    assert count(check(both_ways(torch.erf), X).report, "erf") == 1
    assert count(check(both_ways(torch.neg), X).report, "neg") > 1


def test_work_on_a_broadcast_operand_is_not_done_for_each_element():
    report = check(lambda x, r: x * r.exp(), X, ROW).report
    assert "float32[70]" in report.kernels[0].results


def test_the_threads_share_a_total_of_everything():
    first, *_ = check(
        lambda x, y: ((x * y).sum(), (x * x).sum()), finite(700, 300), finite(700, 300) + 1
    ).report.kernels
    assert first.loops.count("parallel for") == 1
    assert first.operators.count("aten.sum.default") == 2


def test_repeated_layers_share_their_kernels_and_their_memory():
    def stack(depth):
        layers = (torch.nn.Sequential(torch.nn.Linear(70, 70), torch.nn.LayerNorm(70)) for _ in range(depth))
        with torch.no_grad():
            return check(torch.nn.Sequential(*layers), X).report

    shallow, deep = stack(2), stack(8)
    assert {kernel.name for kernel in deep.kernels} == {kernel.name for kernel in shallow.kernels}
    assert deep.graphs[0].arena_bytes == shallow.graphs[0].arena_bytes
    assert deep.graphs[0].native_calls == 1


def test_long_chains_of_index_arithmetic_are_cut():
    def program(x):
        for _ in range(8):
            x = F.pad(x, (2, 1), "reflect")[:, 3:].reshape(6, 10, 14).transpose(0, 2).reshape(35, 24).t() + 1
        return x

    check(program, finite(24, 35))
