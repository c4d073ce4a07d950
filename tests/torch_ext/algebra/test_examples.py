"""The whole algorithms in examples/ converge as they do in eager."""

import pytest

from examples.algebra import l2svm, mlogreg, pnmf
from tests.torch_ext.algebra.harness import compile_formula
from torchkiln.torch_ext import sparse

CASES = {
    pnmf: lambda: [pnmf.make_counts(600, 500)],
    l2svm: lambda: l2svm.make_data(9000),
    mlogreg: lambda: mlogreg.make_data(9000),
}


@pytest.mark.parametrize("example", CASES, ids=lambda module: module.__name__)
def test_it_converges_as_in_eager(example):
    data, compiled = CASES[example](), []

    def prepare(function):
        compiled.append(compile_formula(function))
        return compiled[-1].function

    expected = example.fit(*data)
    losses = example.fit(*(map(sparse, data) if example is pnmf else data), prepare)
    assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] < 0.9 * losses[0]
    assert compiled[0].formulas and not any(each.fallbacks for each in compiled)
