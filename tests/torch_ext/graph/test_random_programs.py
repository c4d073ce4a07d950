"""Seeded programs made of the patterns that the passes look for, compared with eager bit for bit."""

import random

import pytest
import torch

from ..tensors import floats, integers
from .harness import aten, check


def any_dim(x, rng):
    return rng.randrange(-x.ndim, x.ndim)


def cut(x, rng):
    return aten.slice(x, any_dim(x, rng), rng.choice([None, 0, 1, -2]), rng.choice([None, 2, 4, 99, -1]))


def rejoin(x, rng):
    dim = any_dim(x, rng)
    parts = list(x.chunk(rng.choice([1, 2, 3]), dim))
    return torch.cat(parts[:: rng.choice([1, 1, -1])], dim)


def scatter(x, rng):
    x = x.contiguous()
    return aten.slice_scatter(x, rng.choice([lambda part: part, torch.abs, torch.ones_like])(x[:2]), 0, 0, 2)


# Each step takes two earlier values; one that eager refuses for them is left out.
STEPS = [
    lambda x, y, rng: x + y,
    lambda x, y, rng: x * y,
    lambda x, y, rng: x - (-y),
    lambda x, y, rng: x > y,
    lambda x, y, rng: torch.where(~(x > 0), x, y),
    lambda x, y, rng: x * rng.choice([1, 1.0, 0, -1, 2]),
    lambda x, y, rng: x + rng.choice([0, 0.0, -0.0, 1]),
    lambda x, y, rng: x / rng.choice([1, 2, 3]),
    lambda x, y, rng: x * torch.full((), rng.choice([1, 3, 0.1]), dtype=rng.choice([torch.float64, torch.int64])),
    lambda x, y, rng: x + torch.arange(x.shape[-1]) * rng.choice([0, 1, 2]),
    lambda x, y, rng: x ** rng.choice([1, 2, 3]),
    lambda x, y, rng: rng.choice([torch.neg, torch.abs, torch.clone, torch.ones_like, torch.zeros_like])(x),
    lambda x, y, rng: x.to(rng.choice([torch.float32, torch.float64, torch.float16, torch.bool]), copy=True),
    lambda x, y, rng: x.clone(memory_format=torch.contiguous_format),
    lambda x, y, rng: x.transpose(any_dim(x, rng), any_dim(x, rng)),
    lambda x, y, rng: x.reshape(rng.choice([[-1], [2, -1], [-1, 4], list(x.shape)])),
    lambda x, y, rng: x.unsqueeze(any_dim(x, rng)),
    lambda x, y, rng: x.expand(rng.choice([[2, *x.shape], x.shape, y.shape])),
    lambda x, y, rng: x.select(any_dim(x, rng), rng.choice([0, 1, -1])),
    lambda x, y, rng: cut(x, rng),
    lambda x, y, rng: rejoin(x, rng),
    lambda x, y, rng: scatter(x, rng),
    lambda x, y, rng: torch.cat([x, y], any_dim(x, rng)),
    lambda x, y, rng: torch.stack([x, y], any_dim(x, rng)),
    lambda x, y, rng: (x != 0).sum(any_dim(x, rng)),
]


def random_program(seed, inputs, length=14):
    rng = random.Random(seed)
    plan, values = [], list(inputs)
    while len(plan) < length:
        recent = max(len(values) - rng.choice([1, 1, 2, 4, 99]), 0)
        step = rng.choice(STEPS), rng.randrange(recent, len(values)), rng.randrange(len(values)), rng.random()
        step = rng.choice(plan) if plan and rng.random() < 0.1 else step
        try:
            result = step[0](values[step[1]], values[step[2]], random.Random(step[3]))
        except (RuntimeError, IndexError, ValueError):
            continue
        if result.numel():
            plan.append(step)
            values.append(result)
    results = [-1, *rng.sample(range(len(values)), 3)]
    fitting = [index for index, value in enumerate(values) if value.shape == inputs[0].shape and index >= len(inputs)]
    address = inputs[0].untyped_storage().data_ptr()
    fitting = [index for index in fitting if values[index].untyped_storage().data_ptr() != address]
    written = rng.choice(fitting) if fitting and rng.random() < 0.4 else None

    def program(*args):
        values = list(args)
        for function, x, y, choice in plan:
            values.append(function(values[x], values[y], random.Random(choice)))
        if written is not None:
            args[0].copy_(values[written])
        return [values[index] for index in results]

    return program


@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed):
    inputs = floats(4, 4), floats(4, 4).flip(0).t(), integers(4, 1, dtype=torch.int8)
    check(random_program(seed, inputs), *inputs)
