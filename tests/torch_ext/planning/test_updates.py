"""Writes to inputs and to parts of tensors: in place where that is safe, and never over what is still to be read."""

import pytest
import torch
import torch.nn.functional as F

from torchkiln.torch_ext.ir.index import Axis
from torchkiln.torch_ext.planning.nest import stays_in_row

from ..harness import Compiled, check
from ..tensors import finite

CACHE, TOKEN, WHERE = finite(2, 4, 64, 16), finite(2, 4, 1, 16), torch.tensor([5])


def attend(cache, token):
    return F.scaled_dot_product_attention(token, cache, cache)


def by_index(cache, token, where):
    return attend(cache.index_copy_(2, where, token), token)


def by_slices(cache, token, where):
    cache[:, :, 5:6] = token * 2
    cache[:, :, 6] = cache[:, :, 5] + cache[:, :, 6]
    return attend(cache, token)


@pytest.mark.parametrize("update", [by_index, by_slices])
def test_a_cache_is_updated_without_a_copy(update):
    report = check(update, CACHE, TOKEN, WHERE).report
    assert report.graphs[0].arena_bytes < CACHE.nbytes / 8, report


def test_a_recurrence_fills_its_result_in_place():
    def running(x):
        out = torch.zeros_like(x)
        for step in range(1, 8):
            out[step] = out[step - 1].flip(0) * 0.5 + x[step]
        return out

    assert sum("< 2400" in kernel.loops for kernel in check(running, finite(8, 300)).report.kernels) == 1


def old_values_are_read_afterwards(cache, token, where):
    new = cache.index_copy(2, where, token)
    difference = (new - cache).sum(2)
    cache.copy_(new)
    return difference


def the_input_is_not_written(cache, token, where):
    return cache.index_copy(2, where, token).index_copy(2, where + 1, token) + 1


def both_versions_are_returned(cache, token, where):
    first = cache * 2
    return first, first.index_copy(2, where, token)


def the_update_reads_what_it_replaces(cache, token, where):
    cache[:, :, 1:9] = cache[:, :, :8].clone()
    return cache.index_copy_(2, torch.cat([where, where + 1]), cache[:, :, 4:6].clone()) + 1


@pytest.mark.parametrize(
    "program",
    [
        old_values_are_read_afterwards,
        the_input_is_not_written,
        both_versions_are_returned,
        the_update_reads_what_it_replaces,
    ],
)
def test_what_is_still_needed_survives(program):
    check(program, CACHE, TOKEN, WHERE)


def test_a_write_waits_for_calls_that_read_a_view():
    def program(x):
        view = x.t()
        new = x * 2 + view.median(0).values
        solved = torch.linalg.solve(view, new)
        x.copy_(new)
        return solved

    Compiled(program).check(finite(8, 8) + 5 * torch.eye(8))


def test_a_write_waits_for_kernels_that_read_under_another_name():
    def program(x):
        bits = x.flatten().view(torch.int32).flip(0) + 1
        x.mul_(2)
        return bits

    check(program, finite(2000, 1000))


def test_a_load_stays_in_its_row_only_with_the_stores_stride():
    row, column = Axis(4), Axis(2)
    assert stays_in_row(row * 8 + column, row * 8 + column + 2, row)
    assert not stays_in_row(row * 4 + column, row * 8 + column, row)
    assert not stays_in_row(row * 9, row * 8 + column, row)
