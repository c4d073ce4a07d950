"""Rewrites of equal values that a caller could still notice, through aliasing, strides or writes."""

import pytest
import torch
import torch.nn.functional as F

from ..tensors import finite, floats
from .harness import aten, check, run_passes, trace

X = floats(4, 6)


def swap(x, y):
    a, b = x.clone(), y * 1
    x.copy_(b)
    y.copy_(a)
    return a.sin()


def old_value(x):
    before = x.view(24).clone()
    x.copy_(x + 1)
    return before[1:]


def late_read(x, y):
    negated = -x
    x.copy_(y)
    return y + negated


def shift(x):
    x[1:].copy_(x[:-1].clone())
    return x.sin()


def repeated_pieces(x):
    return x.sort()[0], x.sort()[0], x.split(2)[0], x.split(2)[0]


def sparse_operand(x):
    return x.to_sparse().clone().to_dense() * 1


PROGRAMS = {
    "copy of an input": lambda x: x.clone(),
    "no-op on an input": lambda x: (x * 1, x - 0.0, x.view(4, 6), x.t().t(), torch.cat([x])),
    "view of a copy": lambda x: x.clone().t(),
    "copy of an output": lambda x: (y := x.sin(), y.clone(), y.view(4, 6), (y * 1)[0]),
    "two copies": lambda x: ((y := x.sin()).clone(), y.clone()),
    "equal outputs": lambda x: (x.sin(), x.sin(), x.sin().t(), x.t(), x.t()),
    "equal pieces": repeated_pieces,
    "slices of one cat": lambda x: ((y := torch.cat([x.sin(), x.cos()]))[:4], y[4:]),
    "slice of a cat of inputs": lambda x: torch.cat([x, x])[:4],
    "stack beside cat": lambda x: (torch.stack([x, x]), torch.cat([x, x])),
    "strides of a slice": lambda x: x.abs()[:, 1],
    "strides of an expansion": lambda x: x.expand(2, 4, 6).abs(),
    "strides further on": lambda x: torch.cat([x.t()]).sin().cos(),
    "view further on": lambda x: (x[:, :4] * 1).view(16).sin(),
    "offset further on": lambda x: aten.select_scatter(x[1:].clone(), x[0], 0, 1),
    "constant": lambda x: (torch.arange(3) * 2, torch.tensor([1.0, 2.0]), (torch.arange(4) * 2).view(2, 2)),
    "equal fills": lambda x: (torch.ones(3) + 1, torch.ones(3) + 1),
    "transposed fill": lambda x: torch.zeros_like(x.t()),
    "old value": old_value,
    "overlapping write": shift,
    "data-dependent size": lambda x: (x.nonzero().clone() * 1)[:, 0] + x.nonzero()[:, 0],
    "empty": lambda x: torch.cat([x[:0] * 1, x[:0]]).t().abs(),
    "no tensors": lambda x: (None, 3, x * 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_caller_cannot_tell(name):
    check(PROGRAMS[name], X, symbolic=name == "data-dependent size")


@pytest.mark.parametrize("function", [swap, late_read])
def test_reads_stay_before_writes(function):
    check(function, X, finite(4, 6))


def test_sparse_tensors_are_left_alone():
    module = trace(lambda x: (x.clone() * 1).clone(), finite(4, 6).to_sparse())
    assert not run_passes(module).rewrites


def test_private_value_may_become_the_output():
    assert check(lambda x: (x.sin() * 1).clone(), X).calls == ["sin"]


def test_copy_stands_in_where_an_alias_may_not():
    assert check(lambda x: torch.cat(x.chunk(2)), X).calls == ["clone"]


def test_output_does_not_become_a_view():
    outcome = check(lambda x: (x.sin().view(24).clone(), x.t().cos(), torch.stack([x, x])), X)
    assert not any(y._is_view() for y in outcome.module(X))


def test_unit_dimensions_keep_their_memory_format():
    def convolve(x, weight):
        return F.conv2d(x.clone(memory_format=torch.contiguous_format), weight)

    check(convolve, finite(2, 5, 5, 1).permute(0, 3, 1, 2), finite(4, 1, 3, 3))


def test_attention_takes_a_mask_with_repeated_rows():
    def attend(q, keep):
        mask = torch.where(keep.expand(1, 1, 4, 4), 0.0, -1e9)
        return aten._scaled_dot_product_flash_attention_for_cpu(q, q, q, attn_mask=mask)[0]

    outcome = check(attend, finite(1, 2, 4, 8), torch.tensor([True, True, False, True]))
    assert outcome.rewrites["sink_expand"]
    assert "clone" not in outcome.calls


def test_errors_in_constants_wait_for_the_call():
    outcome = run_passes(trace(lambda x: x + torch.arange(6) // torch.zeros(6, dtype=torch.long), X))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        outcome.module(X)


def test_equal_tables_are_stored_once():
    outcome = check(lambda x: x * torch.arange(6.0).exp() + x * torch.arange(6.0).exp(), X)
    assert outcome.calls == ["mul", "add"]
    assert len(list(outcome.module.buffers())) == 1
