"""Random sums and products: the pass keeps their values, and never raises their cost."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.torch_ext.algebra.harness import assert_near, check, compile_formula, random_sparse
from torchkiln.torch_ext.graph.algebra.cost import cost_of
from torchkiln.torch_ext.graph.pipeline import optimize

pytestmark = pytest.mark.slow

SIZES = 1, 3, 24, 60, 60


class Expression:
    """A function of `inputs`. Parts are used again now and then, so that results are shared."""

    def __init__(self, seed, with_sparse=False):
        self.draw, self.inputs, self.made, self.with_sparse = random.Random(seed), [], {}, with_sparse
        self.outputs = [self.output() for _ in range(self.draw.choice([1, 1, 2]))]

    def __call__(self, *inputs):
        return [output(inputs) * 1.5 for output in self.outputs]

    def output(self):
        rows, columns = self.draw.choices(SIZES, k=2)
        inner = self.matrix(rows, columns, self.draw.randint(2, 4))
        ending = self.draw.choice(
            [torch.sum, torch.trace, torch.diag, torch.norm, torch.Tensor.clone, lambda x: x.mean(0)]
        )
        return lambda inputs: ending(inner(inputs))

    def matrix(self, rows, columns, depth):
        known = self.made.setdefault((rows, columns), [])
        if known and self.draw.random() < 0.3:
            return self.draw.choice(known)
        known.append(made := self.build(rows, columns, depth))
        return made

    def build(self, rows, columns, depth):
        draw, k = self.draw, self.draw.choice(SIZES)
        if not depth:
            is_sparse = self.with_sparse and draw.random() < 0.4
            self.inputs.append(random_sparse(rows, columns, 0.08) if is_sparse else torch.rand(rows, columns) - 0.2)
            position = len(self.inputs) - 1
            return lambda inputs: inputs[position]
        same, step = (rows, columns), draw.choice([1, 2])
        forms = [
            *[(torch.matmul, (rows, k), (k, columns))] * 5,
            (lambda a, b: torch.einsum("ki,jk->ij", a, b), (k, rows), (columns, k)),
            (lambda a, b, c: torch.addmm(c, a, b, beta=0.5, alpha=-2), (rows, k), (k, columns), (1, columns)),
            (lambda a, b: (a[:, None] * b).sum(2), (rows, k), (columns, k)),
            (torch.add, same, same),
            (torch.sub, same, (rows, 1)),
            (torch.mul, same, same),
            (torch.mul, (1, columns), (rows, 1)),
            (lambda a, b: a / (b.abs() + 1), same, (1, columns)),
            (lambda a: 1 - 0.3 * a, same),
            (lambda a: a**2, same),
            (torch.sin if not self.with_sparse else draw.choice([torch.tanh, torch.sigmoid]), same),
            (torch.t, (columns, rows)),
            (lambda a: a.reshape(rows, columns), (columns, rows)),
            (lambda a: a.reshape(rows, 2, columns).sum(1), (2 * rows, columns)),
            (lambda a: a[2::step, :-1], (2 + rows * step, columns + 1)),
            (lambda a: a.mean(1, keepdim=True).expand(rows, columns), (rows, k)),
            (lambda a, b: torch.diag(a[0]) @ b, (1, rows), same),
        ]
        function, *shapes = draw.choice(forms)
        operands = [self.matrix(*shape, depth - draw.randint(1, min(2, depth))) for shape in shapes]
        return lambda inputs: function(*(operand(inputs) for operand in operands))


def optimized(expression, inputs, disabled):
    module = make_fx(lambda *each: expression(*each), tracing_mode="fake")(*inputs)
    records = optimize(module, disabled)
    module.recompile()
    return module, any(record.formulas for record in records)


@pytest.mark.parametrize("block", range(2))
def test_values_stay_and_costs_never_rise(block):
    rewritten = 0
    for seed in range(40 * block, 40 * block + 40):
        expression = Expression(seed)
        inputs = [each.double() for each in expression.inputs]
        (before, _), (after, has_changed) = (optimized(expression, inputs, off) for off in (["sum_product"], []))
        for actual, expected in zip(after(*inputs), expression(*inputs)):
            assert_near(actual, expected, 1e-7)
        assert cost_of(after.graph.nodes).total <= cost_of(before.graph.nodes).total, seed
        rewritten += has_changed
    assert rewritten >= 12


@pytest.mark.parametrize("seed", range(8))
def test_compiled_with_sparse_operands_and_gradients(seed):
    expression = Expression(seed, with_sparse=True)
    inputs = [x.requires_grad_((seed % 2 and type(x) is torch.Tensor) or False) for x in expression.inputs]
    check(expression, expression, *inputs, tolerance=2e-4)
    dynamic = seed % 4 > 2 and torch.__version__ >= "2.14"  # Before, `trace` has no gradient at symbolic sizes.
    check(compile_formula(expression, dynamic=dynamic).function, expression, *inputs, tolerance=2e-4)
