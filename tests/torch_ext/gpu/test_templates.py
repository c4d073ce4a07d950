"""Each kind of kernel against eager on the same device."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import accuracy, workloads
from benchmarks.algebra.workloads import counts, mlogreg_hessian_vector, pnmf_step
from torchkiln.torch_ext import explain, sparse
from torchkiln.torch_ext.runtime.gpu.discovery import device_for
from torchkiln.torch_ext.runtime.gpu.records import Function, Product
from torchkiln.torch_ext.runtime.queueing import build_gpu_code
from torchkiln.torch_ext.runtime.runner import make_runner
from torchkiln.torch_ext.runtime.serialization import from_json, to_json

from ..algebra.harness import assert_near
from ..harness import Compiled, assert_close, check
from ..tensors import floats

pytestmark = pytest.mark.slow


@pytest.fixture
def randn(device):
    return lambda *shape, dtype=torch.float32: torch.randn(shape).to(device, dtype)


def kernels(compiled):
    plans = [each.plan for each in compiled.compilations]
    assert not any(plan.kernels for plan in plans)  # No C++.
    return [plan.gpu_kernels[each.kernel] for plan in plans for part in plan.segments for each in part.launches]


def kinds(function):
    return [dimension.kind for dimension in function.dimensions]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_elementwise_work_is_one_kernel(dtype, randn):
    def function(x, y, bias):
        return torch.where(x > 0, F.gelu(x + bias), y.tanh()) * 0.3

    [kernel] = kernels(check(function, *(randn(*shape, dtype=dtype) for shape in ((33, 70), (33, 70), (70,)))))
    assert kinds(kernel) == ["grid"]


def test_special_values_survive(device):
    def function(x, y):
        return x * y, x + y, -x, x.abs(), torch.maximum(x, y).isnan(), x / y, x * 1e-10 * y, x.amax(0).isnan()

    check(function, floats(9, 9).to(device), floats(9, 9).flip(1).to(device), exact=True)


def test_runs_of_negative_integers_are_divided_lane_by_lane(device):
    def function(x):
        run = torch.arange(-2048, 2048, device=x.device)
        return x + run // 4, x + run % 16, x + run.div(8, rounding_mode="trunc"), x + run.fmod(16)

    check(function, torch.zeros(4096, dtype=torch.int64, device=device), exact=True)


def test_every_quotient_of_bytes(device):
    def function(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), ~a

    for dtype in torch.int8, torch.uint8:
        every = torch.arange(256).to(device, dtype)
        check(function, every[:, None].clone(), every[1:].clone(), exact=True)


def test_operands_that_lie_across_each_other_are_tiled(randn):
    [kernel] = kernels(check(lambda x, y: x + y.t(), randn(70, 45), randn(45, 70)))
    assert kinds(kernel) == ["grid", "grid"]


@pytest.mark.parametrize(("width", "kind"), [(96, "whole"), (5001, "loop")])
def test_a_row_is_reduced_in_one_block_or_in_a_loop(width, kind, randn):
    compiled = check(lambda x: F.layer_norm(x, [width]).softmax(1), randn(600, width))
    [kernel] = kernels(compiled)
    assert set(kinds(kernel)) == {"grid", kind}


def test_few_long_reductions_are_split(randn):
    partial, total = kernels(check(lambda x: (x * x).sum(1), randn(2, 300_001)))
    assert "grid" in kinds(partial) and partial.dimensions[0].extent > 2
    assert total.dimensions[0].extent == 2


def test_several_aggregates_read_their_operand_once(randn):
    first, *_ = kernels(check(lambda x: (x.sum(), (x * x).sum(), x.amax()), randn(300_000)))
    assert first.source.count("tl.load") == 1
    assert first.source.count("reduce(") == 3


def test_half_precision_is_summed_in_float32(device):
    ones = torch.ones(3, 4099, dtype=torch.bfloat16, device=device)
    check(lambda x: (x.sum(1), x.mean()), ones, exact=True)


def test_gathers_and_scatters(randn, device):
    def function(table, rows, x):
        looked_up = F.embedding(rows, table)
        return (
            looked_up * x,
            table.index_add(0, rows, x),
            table.index_copy(0, rows[:1], x[:1]),
            x.gather(1, rows[:, None] % 24),
        )

    rows = torch.randint(0, 11, (200,)).to(device)
    check(function, randn(11, 24).requires_grad_(), rows, randn(200, 24).requires_grad_())


def pooling_gradient(x):
    pooled, indices = F.max_pool2d_with_indices(x, 3, padding=1)
    return torch.ops.aten.max_pool2d_with_indices_backward(torch.ones_like(pooled), x, 3, 3, 1, 1, False, indices)


def test_indices_that_fit_16_bits(randn):
    check(pooling_gradient, randn(2, 2, 6, 6, dtype=torch.bfloat16), exact=True)


def test_scans(randn):
    check(lambda x: (x.cumsum(1), x.cumsum(0)), randn(70, 5000))


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(device):
    compiled, x = Compiled(lambda x: F.dropout(x, 0.25)), torch.ones(200, 200, device=device, requires_grad=True)
    torch.manual_seed(3)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(3)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - 0.25) < 0.01
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_a_seed_gives_the_draws_that_it_gives_in_cpp():
    def draws(target):
        torch.manual_seed(0)
        return Compiled(lambda x: F.dropout(x, 0.5), target=target)(torch.ones(999))

    assert torch.equal(draws("triton"), draws("cpp"))


def test_one_build_serves_several_sizes(randn):
    def block(x, w):
        return F.layer_norm(F.gelu(x @ w), [w.shape[1]]).softmax(-1).sum(0)

    compiled = Compiled(block, dynamic=True)
    for rows, depth, width in (5, 24, 40), (2, 3, 7), (64, 32, 4500):
        compiled.check(randn(rows, depth).requires_grad_(), (randn(depth, width) / depth).requires_grad_())
    assert len(compiled.compilations) == 2


def test_operands_at_any_address(randn):
    compiled, memory = Compiled(lambda x: x.exp().sum(1)), randn(64 * 64 + 3)
    for start in 0, 1, 0, 3:
        x = memory[start : start + 64 * 64].view(64, 64)
        assert_close(compiled(x), x.exp().sum(1))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_pnmf_works_only_at_the_stored_entries(device):
    x, w, h = (each.to(device) for each in (counts(150, 0.02), torch.rand(150, 20), torch.rand(20, 150)))
    compiled = Compiled(pnmf_step)
    for actual, expected in zip(compiled(sparse(x), w, h), pnmf_step(x.to_dense().double(), w.double(), h.double())):
        assert_near(actual, expected)
    assert all(isinstance(each, Function) for each in kernels(compiled))
    assert not compiled.fallbacks
    assert compiled.report.graphs[0].arena_bytes < 150 * 150 * 4


def test_a_tall_matrix_times_a_few_columns_and_back(randn):
    x, p, v = randn(3000, 200), randn(3000, 4), randn(200, 4)
    assert_near(Compiled(mlogreg_hessian_vector)(x, p, v), mlogreg_hessian_vector(x.double(), p.double(), v.double()))


def test_a_small_transformers_training_step(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, activation="gelu", batch_first=True)
    layers = nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(32 * 8, 5)
    model = workloads.WithLoss(nn.Sequential(*layers)).to(device)
    args = torch.randint(50, (4, 8)).to(device), torch.randint(5, (4,)).to(device)
    steady = accuracy.without_dropout(model)
    assert accuracy.training_error(Compiled(steady), steady, args) < 1e-4

    compiled, optimizer, before = Compiled(model), torch.optim.SGD(model.parameters(), 0.05), steady(*args).item()
    for _ in range(3):
        optimizer.zero_grad()
        compiled(*args).backward()
        optimizer.step()
    assert accuracy.without_dropout(model)(*args) < 0.7 * before
    assert set(compiled.fallbacks) <= compiled.left_to_gpu_libraries


def test_a_small_convolutional_networks_training_step(randn, device):
    layers = (
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 5),
    )
    model = workloads.WithLoss(nn.Sequential(*layers)).to(device)
    twin, args = copy.deepcopy(model), (randn(6, 3, 8, 8), torch.randint(5, (6,)).to(device))
    compiled = Compiled(model)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for each in compiled, twin:
            each(*args).backward()
    close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
    close(model.state_dict(), twin.state_dict())
    close(*([weight.grad for weight in each.parameters()] for each in (model, twin)))
    assert compiled.fallbacks == ["convolution", "convolution_backward"]


def normalized_product(x, w):
    return F.layer_norm((x @ w).tanh(), [w.shape[1]]) @ w.t()


def test_a_plan_runs_from_json(randn, device):
    x, w = randn(9, 24), randn(24, 40)
    [compilation] = check(normalized_product, x, w).compilations
    plan = from_json(to_json(compilation.plan))
    assert plan == compilation.plan
    [result] = make_runner(plan, {}, None, build_gpu_code(plan, {device: device_for(device)}))([x, w])
    assert_close(result, normalized_product(x, w))


def test_kernels_can_be_checked_and_explained(randn):
    x, w = randn(9, 24), randn(24, 40)
    check(normalized_product, x, w, check=True)
    report = explain(normalized_product, x, w, options={"target": "triton"})
    assert any("tl.load" in kernel.source for kernel in report.kernels)
    assert any("cuBLAS" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize(("rows", "dtype"), [(2, torch.float32), (2, torch.float16), (40, torch.float32)])
@torch.no_grad()
def test_int8_weights(rows, dtype, randn, device):
    model, x = nn.Sequential(nn.Linear(70, 90), nn.ReLU()).to(device, dtype), randn(rows, 70, dtype=dtype)
    compiled = Compiled(model, quantize="int8-weights")
    assert 1e-4 < accuracy.relative_error(compiled(x), model(x)) < 0.02
    assert any(torch.int8 in each.pointers for each in kernels(compiled))
    assert any(isinstance(each, Product) for each in kernels(compiled)) == (rows == 40)


@pytest.mark.parametrize(("option", "tolerance"), [("int8", 0.02), ("int4", 0.12)])
@torch.no_grad()
def test_a_quantized_table_and_its_tied_output_layer(option, tolerance, device):
    model = nn.Sequential(nn.Embedding(4096, 64), nn.RMSNorm(64), nn.Linear(64, 4096, bias=False)).to(device)
    model[2].weight, ids = model[0].weight, torch.randint(4096, (2,), device=device)
    compiled = Compiled(model, quantize=option)
    assert 1e-4 < accuracy.relative_error(compiled(ids), model(ids)) < tolerance
    assert [each.is_quantized for each in compiled.report.weights] == [True]


@pytest.mark.parametrize(("option", "tolerance"), [("int8", 0.02), ("int4", 0.12), ("bfloat16", 0.01)])
@pytest.mark.parametrize(("rows", "dtype"), [(2, torch.float16), (40, torch.float32)])
@torch.no_grad()
def test_other_formats(option, tolerance, rows, dtype, randn, device):
    model, x = nn.Sequential(nn.RMSNorm(100), nn.Linear(100, 90)).to(device, dtype), randn(rows, 100, dtype=dtype)
    compiled = Compiled(model, quantize=option)
    assert 1e-4 < accuracy.relative_error(compiled(x), model(x)) < tolerance
    assert option == "bfloat16" or any(torch.uint8 in kernel.pointers for kernel in kernels(compiled))
