"""The index algebra against plain integers."""

import itertools
import random

import pytest

from torchkiln.torch_ext.ir.index import (
    Axis,
    Symbol,
    at_most,
    bound,
    divide_exactly,
    dot,
    maximum,
    minimum,
    rebuild,
    render,
    stride_of,
)
from torchkiln.torch_ext.ir.tensor import dense_strides, unflatten

N, M = Symbol("n", 4, minimum=1), Symbol("m", 6, minimum=1)


def random_expression(rng, leaves, depth):
    """As a function, so that it can run on atoms and on integers."""
    if depth == 0:
        leaf, number = rng.randrange(leaves + 1), rng.randint(-7, 12)
        return lambda at: (*at, number)[leaf]
    left, right = (random_expression(rng, leaves, rng.randrange(depth)) for _ in range(2))
    constant = rng.choice([2, 3, 4, 6, 12])
    divisor = rng.choice([lambda at: constant, lambda at: at[0], lambda at: at[0] * constant])
    return rng.choice(
        [
            lambda at: left(at) + right(at),
            lambda at: left(at) - right(at),
            lambda at: left(at) * divisor(at) + right(at),
            lambda at: left(at) // divisor(at),
            lambda at: left(at) % divisor(at),
            lambda at: minimum(left(at), right(at)),
            lambda at: maximum(left(at), right(at)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_the_value_and_bounds_hold(seed):
    rng = random.Random(seed)
    atoms = (N, Axis(N), Axis(6), Axis(N * 2))
    points = [(n, *rest) for n in (1, 2, 3) for rest in itertools.product(range(n), range(6), range(2 * n))]
    for _ in range(150):
        function = random_expression(rng, len(atoms), 4)
        index = function(atoms)
        low, high = bound(index, upper=False), bound(index, upper=True)
        for point in rng.sample(points, 12):
            value = dict(zip(atoms, point)).__getitem__
            assert rebuild(index, value) == function(point), render(index)
            assert low is None or rebuild(low, value) <= function(point)
            assert high is None or rebuild(high, value) >= function(point)


@pytest.mark.parametrize("shape", [(2, 3, 4), (N, 12, 64), (N, M, 3), (5, 1, M)])
def test_a_reshape_and_its_inverse_cancel(shape):
    indices = [0 if size == 1 else Axis(size) for size in shape]
    assert unflatten(dot(indices, dense_strides(shape)), shape) == indices
    flat = Axis(shape[0] * shape[1] * shape[2])
    assert dot(unflatten(flat, shape), dense_strides(shape)) is flat


def test_strides_quotients_and_comparisons():
    i, j = Axis(N), Axis(8)
    assert stride_of(i * M * 8 + j, i) == 8 * M
    assert stride_of(j // 2, j) is None
    assert divide_exactly(N * M * 6 + N * 3, N * 3) == 2 * M + 1
    assert divide_exactly(N + 1, N) is None
    assert at_most(i * 8 + j + 1, N * 8)
    assert not at_most(i * 8 + j + 2, N * 8)
    assert eval(render((N * 3 + 1) // 2 - minimum(M, 5)), {"n": 5, "m": 9}) == 3
