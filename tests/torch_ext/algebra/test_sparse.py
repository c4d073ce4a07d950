"""`sparse()` in dense formulas, compiled and not."""

import copy
import pickle

import pytest
import scipy.sparse
import torch
import torch.nn.functional as F

from tests.torch_ext.algebra.harness import assert_near, check, compile_formula, random_sparse
from torchkiln.torch_ext import explain, sparse
from torchkiln.torch_ext.sparsity.tensor import SparseMatrix

pytestmark = pytest.mark.slow

ROWS, COLUMNS, RANK = 310, 290, 5
# Of the sparse x and w, which differ in their entries, and the factors u and v. None needs a dense ROWS x COLUMNS.
FORMULAS = {
    "times a matrix": lambda x, w, u, v: (x @ v, u.T @ x, x.T @ u, v.T @ x.T),
    "times a vector": lambda x, w, u, v: (x @ v[:, 0], u[:, 1] @ x, F.linear(x, v.T, v[0])),
    "by einsum": lambda x, w, u, v: torch.einsum("ij,ik,jk->k", x, u, v),
    "reductions": lambda x, w, u, v: (
        x.sum() * u,
        x.sum(0, keepdim=True) @ v,
        x.mean(1, keepdim=True) * u,
        x.norm(),
        (x > 1).sum(1),
    ),
    "moments and extremes": lambda x, w, u, v: (x.var(0) @ v, x.std(), x.amax(1), (-x).amax(0), x.min(), x.norm(1, 1)),
    "scaled rows and columns": lambda x, w, u, v: (x.sqrt() * u[:, :1] / v[:, 0]).sum(0),
    "not zero at zero": lambda x, w, u, v: (x.exp() @ v, (x + 1).log().sum(), torch.sigmoid(x).mean(0)),
    "two patterns": lambda x, w, u, v: ((x * w) @ v, (x - 2 * w) @ v, (x + x**2) @ v),
    "gradient of a squared loss": lambda x, w, u, v: (u @ v.T - x) @ v,
    "squared loss": lambda x, w, u, v: ((x - u @ v.T) ** 2).sum(),
    "as a norm": lambda x, w, u, v: torch.linalg.norm(x - u @ v.T) ** 2,
    "as a distance": lambda x, w, u, v: torch.dist(x, u @ v.mT),
    "unreduced, then summed": lambda x, w, u, v: F.mse_loss(u @ v.T, x, reduction="none").sum(),
    "weighted losses": lambda x, w, u, v: sum(
        (w * loss(u @ v.T, x, reduction="none")).sum()
        for loss in (F.mse_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
    ),
    "norms of a sparse result": lambda x, w, u, v: (x * u[:, :1]).norm(dim=1),
    "weighted logsigmoid": lambda x, w, u, v: (w * F.logsigmoid(u @ v.T)).sum(),
    "by absolute values": lambda x, w, u, v: (x - u.detach() @ v.detach().T).abs().pow(2).sum() * u,
    "as a mean": lambda x, w, u, v: F.mse_loss(u @ v.T, x),
    "weighted squared loss": lambda x, w, u, v: (w * (x - u @ v.T) ** 2).sum(),
    "masked by itself": lambda x, w, u, v: ((x != 0) * (x - u @ v.T)).square().sum(1),
    "masked by where": lambda x, w, u, v: torch.where(x != 0, x - u @ v.T, 0).abs().sum(),
    "masked by filling": lambda x, w, u, v: (u @ v.T).masked_fill(x == 0, 0).T @ u,
    "weighted sigmoid": lambda x, w, u, v: (w * torch.sigmoid(u @ v.T)) @ v,
    "quotient from the left": lambda x, w, u, v: u.T @ (x / (u @ v.T)),
    "likelihood": lambda x, w, u, v: (x * torch.log(u @ v.T + 1e-9)).sum(),
    "by xlogy": lambda x, w, u, v: (u @ v.T - torch.xlogy(x, u @ v.T)).sum(),
    "with biases": lambda x, w, u, v: (x * (F.linear(u, v, v[:, 0]) + u[:, :1]).relu()).sum(0),
    "product by einsum": lambda x, w, u, v: (x.T * torch.einsum("jk,ik->ji", v, u).tanh()).sum(1),
    "product by broadcasting": lambda x, w, u, v: (x * (u[:, None].detach() * v.detach()).sum(2).exp()) @ v,
}


def inputs(rows=ROWS, columns=COLUMNS, rank=RANK, grad=False, dtype=torch.float32):
    factors = ((torch.rand(size, rank, dtype=dtype) / 2 + 0.1).requires_grad_(grad) for size in (rows, columns))
    return random_sparse(rows, columns, dtype=dtype), random_sparse(rows, columns, 0.05, dtype), *factors


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("grad", [False, True])
def test_no_dense_intermediate(name, grad):
    compiled, args = compile_formula(FORMULAS[name]), inputs(grad=grad)
    check(FORMULAS[name], FORMULAS[name], *args)
    check(compiled.function, FORMULAS[name], *args)
    assert compiled.largest < ROWS * COLUMNS / 4


@pytest.mark.parametrize("name", ["times a matrix", "squared loss", "quotient from the left", "masked by where"])
@pytest.mark.parametrize("dynamic", [True, None])
def test_one_graph_serves_other_matrices(name, dynamic):
    compiled = compile_formula(FORMULAS[name], dynamic)
    for sizes in (ROWS, COLUMNS, RANK), (270, 280, 7), (150, 170, 9):
        check(compiled.function, FORMULAS[name], *inputs(*sizes))
    assert len(compiled.compilations) == (1 if dynamic else 2) and compiled.largest < ROWS * COLUMNS / 4


@pytest.mark.parametrize("rank", [1, 2, 16, 33, 100, 150, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_routines_at_every_width(rank, dtype, two_threads):
    compiled = compile_formula(FORMULAS["quotient from the left"])
    args = inputs(500, 450, rank, dtype=dtype)
    check(compiled.function, FORMULAS["quotient from the left"], *args, tolerance=100 * torch.finfo(dtype).eps)
    assert not compiled.fallbacks


def test_torchs_own_sparse_products():
    def formula(x, w, u, v):
        return torch.sparse.mm(x, v), torch.sparse.addmm(u, x, v, beta=2, alpha=3)

    compiled = compile_formula(formula)
    for run in formula, compiled.function:
        check(run, lambda x, w, u, v: (x @ v, 2 * u + 3 * x @ v), *inputs(grad=True))
    assert compiled.largest < ROWS * COLUMNS / 4


def test_a_norm_of_zero_has_a_gradient_of_zero():
    def formula(x, w, u, v):
        return (x - u @ v.T).norm(dim=1)

    x, w, u, v = inputs(grad=True)
    kept = (torch.arange(ROWS) % 2)[:, None]
    compiled = compile_formula(formula)
    check(compiled.function, formula, x * kept, w, (u * kept).detach().requires_grad_(), v)
    assert compiled.largest < ROWS * COLUMNS / 4


def test_a_huge_value_at_the_zeros_leaves_the_entries_their_digits():
    def formula(x, v):
        return (1 / (x + 1e-20)) @ v

    x, v = F.pad(torch.rand(ROWS, 2) + 1, (0, COLUMNS)), F.pad(torch.rand(2, 3), (0, 0, 0, COLUMNS))
    check(compile_formula(formula).function, formula, sparse(x), v)


def test_a_matrix_beside_its_transpose():
    def formula(x, w, u, v):
        return (x * x.T).sum(1) * u[:, 0], (x + x.T) @ v

    compiled = compile_formula(formula)
    check(compiled.function, formula, *inputs(ROWS, ROWS, grad=True))
    assert compiled.largest < ROWS * ROWS / 4


def test_half_precision():
    check(compile_formula(lambda x, v: x @ v).function, torch.mm, *inputs(dtype=torch.bfloat16)[::3], tolerance=1e-2)


def test_long_rows_are_cut_so_that_threads_share_them(two_threads):
    matrix = (torch.rand(40, 6000) < 0.002) * torch.rand(40, 6000)
    matrix[7], matrix[8] = torch.rand(6000), 0
    for x in sparse(matrix), sparse(matrix.T).T:
        formula = FORMULAS["times a matrix"]
        check(compile_formula(formula).function, formula, x, x, torch.rand(40, 20), torch.rand(6000, 20))
    assert sparse(matrix).pattern.row_starts.diff().max() == 1024


def test_a_sparse_result_stays_sparse_and_passes_gradients():
    def formula(x, w, u, v):
        return w * torch.sigmoid(u @ v.T)

    for grad in False, True:
        compiled = compile_formula(formula)
        (result,) = check(compiled.function, formula, *inputs(grad=grad))
        assert isinstance(result, SparseMatrix) and compiled.largest < ROWS * COLUMNS / 4

    def pair(x, w, u, v):
        return formula(x, w, u, v), u * 2

    for use in lambda both: both[0].sum(1), lambda both: both[1]:
        run = compile_formula(pair).function
        check(
            lambda *args, run=run, use=use: use(run(*args)), lambda *args, use=use: use(pair(*args)), *inputs(grad=True)
        )
    assert_near(result.detach().to_sparse_csr().to_dense(), result)


def test_unstored_entries_annihilate():
    x, other = sparse(torch.eye(2)), torch.tensor([[2, torch.nan], [0, torch.inf]])
    for run in lambda function: function, lambda function: compile_formula(function).function:
        product, quotient = run(lambda x, other: (x * other, x / other))(x, other)
        assert product.to_dense().tolist() == [[2, 0], [0, torch.inf]] and quotient.to_dense().tolist() == [
            [0.5, 0],
            [0, 0],
        ]


def test_other_operators_get_the_dense_matrix():
    def formula(x, w, u, v):
        return x.softmax(1) @ v, (x + u @ v.T).cumsum(0), x[3:5] * 2, x @ w.T, x.to_dense()

    for run in formula, compile_formula(formula).function:
        check(run, formula, *inputs(30, 20, grad=True))


@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (1, 1)])
def test_a_matrix_without_entries(shape):
    def formula(x, u, v):
        return x @ v, (x * (u @ v.T)).sum(), x.T @ u, x.sum(0), x + 1

    args = sparse(torch.zeros(shape)), torch.rand(shape[0], 2), torch.rand(shape[1], 2)
    for run in formula, compile_formula(formula).function:
        check(run, formula, *args)


def both_ways(function):
    return function, compile_formula(function).function


def test_the_gradient_that_a_parameter_keeps_is_dense():
    x, w = random_sparse(9, 7, 0.3), random_sparse(9, 7, 0.3)
    for run in both_ways(lambda x, weight: (x * weight).sum()):
        weight = torch.zeros(9, 7, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)
        for each in x, w:
            optimizer.zero_grad(set_to_none=False)
            run(each, weight).backward()
            weight.sum().backward()
            optimizer.step()
        assert_near(weight, -1.5 * (x + 1) - (w + 1))


def test_writes_reach_the_entries_or_are_refused():
    for run in both_ways(lambda x: x.T.mul_(2).sum(1)):
        x = sparse(torch.eye(2, 3))
        assert run(x).tolist() == [2, 2, 0] and x.to_dense().tolist() == [[2, 0, 0], [0, 2, 0]]
    for write in lambda: x.__setitem__(0, 5), lambda: x.fill_diagonal_(5), lambda: x.copy_(sparse(torch.ones(2, 3))):
        with pytest.raises(NotImplementedError, match="stores nothing"):
            write()
    assert x.zero_().sum() == 0


def test_a_module_loads_a_sparse_buffer():
    module = torch.nn.Module()
    module.register_buffer("x", sparse(torch.eye(2)))
    module.load_state_dict({"x": sparse(3 * torch.eye(2))})
    assert module.x.to_dense().tolist() == [[3, 0], [0, 3]]


def test_inference_mode_keeps_a_matrix_sparse():
    made_outside, v = huge(), torch.ones(1_000_000, 1)
    with torch.inference_mode():
        made_inside = huge()
        for run in both_ways(lambda x, v: (x.T @ v + x.double().sum(), x.detach() @ x.new_ones(len(v)))):
            for x in made_outside, made_inside:
                assert [each.flatten()[:2].tolist() for each in run(x, v)] == [[1001, 1000], [1, 0]]
    assert (made_inside.T @ v).sum() == 1000


def huge(size=1_000_000):
    indices = torch.arange(0, size, 1000).expand(2, -1)
    return sparse(torch.sparse_coo_tensor(indices, torch.ones(size // 1000), (size, size), check_invariants=False))


def test_a_matrix_of_a_trillion_elements():
    x, u = huge(), torch.full((1_000_000, 2), 0.5, requires_grad=True)
    loss = compile_formula(lambda x, u: (u @ u.T).sum() - (x * torch.log(u @ u.T)).sum()).function(x, u)
    loss.backward()
    assert loss.item() == pytest.approx(5e11, rel=1e-5) and u.grad[1, 0].item() == pytest.approx(1e6, rel=1e-5)


def test_a_dense_matrix_that_cannot_fit_is_refused_with_its_operation():
    x, u = huge(), torch.ones(1_000_000, 2)
    with pytest.raises(MemoryError, match=r"aten\.cumsum.* dense 1000000 x 1000000"):
        x.cumsum(0)
    with pytest.raises(Exception, match=r"aten\.cumsum.*test_sparse\.py.* dense 1000000 x 1000000"):
        compile_formula(lambda x: x.cumsum(0).sum()).function(x)
    with pytest.raises(Exception, match=r"aten\.mm.* dense 1000000 x 1000000"):
        compile_formula(lambda x, u: (x * (u @ u.T).softmax(1)).sum()).function(x, u)


def test_every_format_gives_the_same_matrix():
    expected = torch.tensor([[0, 3.0, 1], [0, 0, 0], [4, 0, 0]])
    rows, columns, values = [2, 0, 0, 0], [0, 2, 1, 1], torch.tensor([4.0, 1, 1, 2])
    coo = torch.sparse_coo_tensor([rows, columns], values, (3, 3), check_invariants=True)
    unsorted = torch.sparse_csr_tensor([0, 3, 3, 4], [2, 1, 1, 0], [1.0, 1, 2, 4], (3, 3), check_invariants=False)
    from_scipy = scipy.sparse.coo_array((values.numpy(), (rows, columns)), (3, 3))
    given = [expected, coo, unsorted, expected.to_sparse_csr(), expected.to_sparse_csc()]
    for matrix in map(sparse, [*given, from_scipy, from_scipy.tocsr(), scipy.sparse.csc_matrix(from_scipy)]):
        assert torch.equal(matrix.to_dense(), expected) and torch.equal(matrix.T @ torch.eye(3), expected.T)
    for twin in copy.deepcopy(matrix), pickle.loads(pickle.dumps(matrix)), sparse(matrix), matrix.double().mul_(2) / 2:
        assert isinstance(twin, SparseMatrix) and twin.to_dense().tolist() == expected.tolist()
    assert repr(matrix) == "sparse(3 x 3, 3 entries of torch.float32)"


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: sparse([[1]]), "not list"),
        (lambda: sparse(torch.ones(3)), r"shape \[3\]"),
        (lambda: sparse(torch.eye(2, requires_grad=True)), "no gradient"),
        (lambda: sparse(torch.sparse_coo_tensor([[0], [5]], [1.0], (2, 2), check_invariants=False)), "outside"),
        (lambda: sparse(torch.sparse_csr_tensor([0, 2, 1], [0], [1.0], (2, 2), check_invariants=False)), "must rise"),
        (lambda: sparse(torch.eye(2)) @ torch.ones(3, 3), "cannot be multiplied"),
        (lambda: sparse(torch.eye(2)).add_(1), "not in place"),
    ],
)
def test_bad_input_names_the_cause(make, cause):
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError), match=cause):
        make()


def test_explain_and_check():
    args = inputs()
    report = explain(FORMULAS["quotient from the left"], *args, options={"check": True})
    assert "outer_product" in {kernel.kind for kernel in report.kernels}
    assert f"only at {len(args[0].stored):,} entries" in str(report)
