"""The smallest form of each fault that random programs have found."""

import pytest
import torch
import torch.nn.functional as F

from ..harness import Compiled, check, trainable
from ..tensors import finite


def test_the_gradient_of_pooling_at_symbolic_sizes():
    check(lambda x: F.max_pool2d(x, 3, 2), trainable(2, 3, 8, 9), dynamic=True)


def test_a_scatter_into_a_view_keeps_the_memory_around_it():
    def function(x, row):
        return torch.select_scatter(x[:, 2:], row[2:], 0, 0).as_strided((9,), (2,), 1)

    Compiled(function).check(finite(4, 5), finite(5), exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scatter_into_overlapping_windows(dynamic):
    def function(x, column):
        windows = (x + 1).unfold(0, 3, 2)
        return windows.select_scatter(column, 1, -1), windows.slice_scatter(column[:, None], 1, 0, 1) * 2

    Compiled(function, dynamic=dynamic).check(torch.arange(9.0), torch.arange(4.0) + 20, exact=True)


def test_a_bound_that_differs_between_lanes():
    check(lambda x: [F.adaptive_avg_pool2d(x, size) for size in ((1, 3), (2, 37))], finite(2, 21, 7, 2))


def test_a_split_total_of_rows_that_hold_more_than_one_element():
    def function(x):
        totals = x.sum(1)
        return x * 2, totals.square().sum()

    check(function, finite(32, 7), dynamic=True).check(finite(9001, 5))


@pytest.mark.usefixtures("two_threads")
def test_a_share_that_ends_between_two_unrolled_steps():
    columns = [torch.randint(1, 9, (7, length)).float() for length in (9001, 9024, 9033, 9097)]
    check(lambda *xs: [(x.sum(0), x.amax(0)) for x in xs], *columns, exact=True)
