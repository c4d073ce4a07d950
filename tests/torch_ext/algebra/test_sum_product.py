"""Formulas that no rule names, in several spellings, and what must be left alone."""

import logging

import pytest
import torch
import torch.nn.functional as F

from tests.torch_ext.algebra.harness import assert_near, check, compile_formula
from tests.torch_ext.harness import Compiled
from torchkiln.torch_ext import explain
from torchkiln.torch_ext.ir.index import hint

pytestmark = pytest.mark.slow

N = 96
# Each takes the matrices a, b and c, and a vector v. None needs more than a few operations a matrix element.
QUADRATIC = {
    "sum of a product": lambda a, b, c, v: (a @ b).sum(),
    "by einsum": lambda a, b, c, v: torch.einsum("ik,jk->ij", a, b).mean(),
    "by broadcasting": lambda a, b, c, v: (a[:, :, None] * b[None]).sum(),
    "by ones": lambda a, b, c, v: a.new_ones(1, len(a)) @ (a @ b),
    "row sums": lambda a, b, c, v: (a @ b).T.sum(0, keepdim=True),
    "plus epsilon": lambda a, b, c, v: (a @ b + 1e-3).sum(),
    "scaled and normalized": lambda a, b, c, v: (-2 * (a @ b) / v[:, None]).mean(1),
    "linear layer, pooled": lambda a, b, c, v: F.linear(a.view(4, -1, a.shape[1]), b).mean(1),
    "trace": lambda a, b, c, v: torch.trace(a @ b),
    "trace by diagonal": lambda a, b, c, v: (a @ b.T).diagonal().sum(),
    "trace by identity": lambda a, b, c, v: ((a @ b) * torch.eye(len(a))).sum(),
    "diag": lambda a, b, c, v: torch.diag(a @ b),
    "diagonal, as a view": lambda a, b, c, v: (a @ b).diagonal(),
    "rows": lambda a, b, c, v: (a @ b)[:3],
    "block": lambda a, b, c, v: (a @ b)[5:9, -7::2],
    "element": lambda a, b, c, v: (a @ b)[3, -1] * 2,
    "column of a chain": lambda a, b, c, v: (a @ b @ c)[:, 2].exp2().clamp(max=5),
    "diagonal matrix": lambda a, b, c, v: torch.diag(v) @ a,
    "diagonal on the right": lambda a, b, c, v: a @ torch.diag_embed(v),
    "chain": lambda a, b, c, v: a @ b @ v,
    "chain from the left": lambda a, b, c, v: v @ (a @ (b @ c)),
    "long chain": lambda a, b, c, v: a @ b @ c @ a.T @ b @ c.T @ a @ b @ v[:, None],
    "quadratic form": lambda a, b, c, v: v @ (a.T @ a) @ v,
    "outer product": lambda a, b, c, v: torch.outer(v, v) @ a,
    "ridge": lambda a, b, c, v: (a.T @ a + 0.1 * torch.eye(len(a))) @ v,
    "batched": lambda a, b, c, v: torch.stack([a, b]) @ torch.stack([b, c]) @ v,
}


def inputs(n=N, grad=False, dtype=torch.float32):
    matrices = [torch.rand(n, n, dtype=dtype) * 2 / n for _ in range(3)]
    return [each.requires_grad_(grad) for each in (*matrices, torch.rand(n, dtype=dtype) + 0.5)]


@pytest.mark.parametrize("name", QUADRATIC)
def test_cubic_work_goes(name):
    compiled, args = compile_formula(QUADRATIC[name]), inputs()
    (result,) = check(compiled.function, QUADRATIC[name], *args)
    assert compiled.cost.flops < 24 * N**2 and result.stride() == QUADRATIC[name](*args).stride()


@pytest.mark.parametrize("name", QUADRATIC)
def test_one_graph_serves_every_size(name):
    compiled = compile_formula(QUADRATIC[name], dynamic=True)
    for n in N, 52:
        check(compiled.function, QUADRATIC[name], *inputs(n))
    assert compiled.cost.flops < 24 * N**2 and len(compiled.compilations) == 1


@pytest.mark.parametrize("name", ["sum of a product", "plus epsilon", "trace", "diag", "chain", "quadratic form"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_cubic_work_goes_from_the_gradients_too(name, dynamic):
    if dynamic and name == "trace" and torch.__version__ < "2.14":
        pytest.skip("torch cannot trace this gradient at symbolic sizes")
    compiled = compile_formula(QUADRATIC[name], dynamic)
    check(compiled.function, QUADRATIC[name], *inputs(grad=True))
    assert compiled.cost.flops < 24 * N**2


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, c, v: a @ b + a @ c,
        lambda a, b, c, v: b @ a - 2 * (c @ a) + v,
        lambda a, b, c, v: torch.addmm(F.linear(a, b), a, c),
        lambda a, b, c, v: (a @ b).T + c.T @ a.T,
        lambda a, b, c, v: torch.trace(a @ b @ c),
    ],
)
def test_two_products_become_one(formula):
    compiled = compile_formula(formula)
    check(compiled.function, formula, *inputs())
    assert compiled.cost.products == N**3


def test_a_constant_leaves_a_sum():
    for formula in lambda x, c: (2.5 * x).sum(), lambda x, c: (c * x).sum():
        compiled = compile_formula(formula)
        check(compiled.function, formula, torch.rand(N, N), torch.tensor(3.0))
        assert compiled.cost.flops <= N**2 + 1


@pytest.mark.parametrize("rows", [3000, 40_001])
def test_a_transposed_operand_is_read_where_it_lies(rows):
    x, y = torch.rand(rows, 40), torch.rand(rows)
    report = explain(lambda x, y: x.T @ y, x, y)
    assert report.graphs[0].arena_bytes < x.nbytes / 20 and not report.fallbacks
    check(compile_formula(lambda x, y: x.T @ y).function, lambda x, y: x.T @ y, x, y)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, c, v: (a @ b, (a @ b).sum()),
        lambda a, b, c, v: (a @ b).relu().sum() + (a @ b).sum(),
        lambda a, b, c, v: ((a - b) ** 2).sum(),
        lambda a, b, c, v: (a + b) @ c,
        lambda a, b, c, v: a @ (b @ v),
        lambda a, b, c, v: F.linear(F.linear(a, b, v).relu(), c, v) + a,
        lambda a, b, c, v: (a.bfloat16() @ b.bfloat16()).sum(),
    ],
)
def test_what_would_gain_nothing_stays(formula):
    compiled = compile_formula(formula)
    compiled.function(*inputs())
    assert not compiled.formulas


def test_readers_that_share_a_product_drop_it_together():
    def formula(a, b, c, v):
        product = a @ b
        return product.sum(0), product @ v, product.trace()

    compiled = compile_formula(formula)
    check(compiled.function, formula, *inputs())
    assert compiled.cost.flops < 24 * N**2


def test_an_expanded_square_keeps_its_digits():
    """The loss is a millionth of each of its three terms."""
    u, v, w = torch.rand(1500, 3), torch.rand(1500, 3), torch.rand(1500, 3)
    near = u + 1e-3 * w

    def loss(u, near, v):
        return ((u @ v.T - near @ v.T) ** 2).sum()

    compiled = compile_formula(loss)
    assert_near(compiled.function(u, near, v), loss(u.double(), near.double(), v.double()), 1e-6)
    assert compiled.largest < 1500**2 and "float64" in compiled.formulas[0].texts[0][1]
    assert 0 <= compile_formula(lambda u, v: (u @ v.T - (u * 3) @ v.T / 3).norm()).function(u, v) < 1e-2


def test_disabling_it_restores_eagers_nans():
    a, b = torch.ones(N, N), torch.ones(N, N)
    a[0, 0], b[0, 0] = torch.inf, 0
    assert compile_formula(lambda a, b: (a @ b).sum()).function(a, b).isinf()
    assert compile_formula(lambda a, b: (a @ b).sum(), disable=["sum_product"]).function(a, b).isnan()


def test_an_operand_that_is_overwritten_is_read_in_time():
    def formula(a, b):
        product = a @ b
        a.zero_()
        return product.sum()

    a, b = torch.rand(2, N, N).unbind()
    assert_near(compile_formula(formula).function(a.clone(), b), (a @ b).sum())


@pytest.mark.parametrize("shape, step", [((3, 3), 1), ((), 2)])
def test_a_fill_that_is_no_diagonal(shape, step):
    def formula(value):
        return torch.zeros(shape).flatten().index_fill(0, torch.arange(0, 1, step), value).view(shape) * 2

    check(compile_formula(formula).function, formula, torch.tensor(2.0))


def test_a_plan_that_needs_a_guard_is_dropped_quietly(caplog, monkeypatch):
    def formula(a, b):
        return (b.T @ a.T)[1:-1:3].mean()

    monkeypatch.setattr(logging.getLogger("torch.fx.experimental.symbolic_shapes"), "handlers", [caplog.handler])
    check(compile_formula(formula, True).function, formula, torch.rand(90, 70, requires_grad=True), torch.rand(70, 80))
    assert "evaluate_expr" not in caplog.text


def test_explain_shows_the_formula(tmp_path):
    report = explain(lambda a, b: (a @ b).sum(), torch.rand(N, 8), torch.rand(8, N))
    (rewrite,) = report.rewrites
    assert rewrite.texts == [
        ("sum_1 = sum(mm(arg0_1, arg1_1))", "sum_1 = sum[j](sum[i](arg0_1[i,j]) * sum[k](arg1_1[j,k]))")
    ]
    assert rewrite.flops == (2 * N * N * 8 + N * N, 2 * N * 8 + 16) and rewrite.bytes[1] < rewrite.bytes[0] / 10
    report.save(tmp_path / "report.html")
    for text in str(report), (tmp_path / "report.html").read_text():
        assert rewrite.texts[0][1] in text and f"FLOPs {rewrite.flops[0]:,}" in text


STREAMED = {
    "plain": lambda x, p, v: x.T @ (x @ v),
    "vector": lambda x, p, v: x.T @ (p[:, 0] * torch.sigmoid(x @ v[:, 0])),
    "from the left": lambda x, p, v: (x @ v).tanh().T @ x,
    "softmax": lambda x, p, v: x.T @ (F.linear(x, v.T, v[0]).softmax(1) - p) + v,
    "hessian": lambda x, p, v: x.T @ ((q := p * (x @ v)) - p * q.sum(1, keepdim=True)),
}


@pytest.mark.parametrize("name", STREAMED)
@pytest.mark.parametrize("rows, columns, dynamic", [(16_384, 1, False), (15_003, 3, False), (15_003, 4, True)])
def test_a_tall_matrix_is_read_once(name, rows, columns, dynamic, two_threads):
    compiled = compile_formula(STREAMED[name])
    for count in [rows, 130, 7] if dynamic else [rows]:
        x, p = torch.randn(count, 50), torch.rand(count, columns)
        for each in [x, p] * dynamic:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        check(compiled.function, STREAMED[name], x, p, torch.randn(50, columns) / 7)
    (compilation,) = compiled.compilations
    assert sum(any(list(map(hint, each.shape)) == [rows, 50] for each in step.reads) for step in compilation.steps) == 1


def test_the_mean_of_a_linear_layer_over_batches_needs_no_product_for_its_gradients():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((4, 50, 16), (200, 16), (200,)))
    compiled = Compiled(lambda *operands: F.linear(*operands).mean()).check(x, weight, bias)
    assert "matmul" not in {kernel.kind for kernel in compiled.report.kernels}
