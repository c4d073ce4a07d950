"""The backend inside training loops as people write them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.operators import computing_operators

from ..harness import Compiled, assert_close, trainable
from ..tensors import finite

pytestmark = pytest.mark.slow


def network():
    return nn.Sequential(
        nn.Linear(20, 300), nn.LayerNorm(300), nn.GELU(), nn.Linear(300, 70), nn.ReLU(), nn.Linear(70, 3)
    )


def assert_same_gradients(mine, theirs, tolerance=1e-4):
    for actual, expected in zip(mine.parameters(), theirs.parameters(), strict=True):
        assert (actual.grad - expected.grad).norm() <= tolerance * expected.grad.norm()


OPTIMIZERS = {
    "SGD": lambda weights, **how: torch.optim.SGD(weights, 0.1, momentum=0.9, weight_decay=0.01, **how),
    "AdamW": lambda weights, **how: torch.optim.AdamW(weights, 0.01, **how),
}


@pytest.mark.usefixtures("two_threads")  # Fusion's choices depend on the number.
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_step_is_a_few_kernels_in_one_call(name, foreach):
    mine = network()
    theirs = copy.deepcopy(mine)
    optimizer, reference = (OPTIMIZERS[name](model.parameters(), foreach=foreach) for model in (mine, theirs))
    step = Compiled(lambda: optimizer.step(), fullgraph=False)
    for _ in range(3):
        for weight, twin in zip(mine.parameters(), theirs.parameters()):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.clone()
        step()
        reference.step()
    torch.testing.assert_close(mine.state_dict(), theirs.state_dict())
    graph = step.report.graphs[-1]
    assert graph.native_calls == 1
    assert len({kernel.name for kernel in graph.kernels}) <= 5
    assert graph.arena_bytes < mine[0].weight.nbytes  # The large weights are updated in place.
    assert computing_operators(step) == {}


def test_a_write_in_generated_code_is_seen_by_autograd():
    weight = trainable(5)
    loss = (weight * weight).sum()
    with torch.no_grad():
        Compiled(lambda w: w.mul_(2).sum())(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast():
    mine, x = network(), finite(64, 20)
    theirs = copy.deepcopy(mine)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = Compiled(mine)(x), theirs(x)
    assert_close(actual, expected)
    for output in actual, expected:
        output.float().square().sum().backward()
    assert_same_gradients(mine, theirs, 0.05)


def test_gradient_accumulation_across_a_graph_break_and_batch_sizes():
    def loss(model, x):
        hidden = model[:3](x)
        torch._dynamo.graph_break()
        return model[3:](hidden).square().mean()

    mine = network()
    theirs, compiled = copy.deepcopy(mine), Compiled(loss, dynamic=None, fullgraph=False)
    batches = [finite(rows, 20) for rows in (8, 5, 33)]
    for pending in [compiled(mine, x) for x in batches]:  # What each call saved must outlast the others.
        pending.backward()
    for x in batches:
        loss(theirs, x).backward()
    assert_same_gradients(mine, theirs)
    assert not compiled.fallbacks


def test_a_checkpointed_block_is_run_again_with_the_same_dropout():
    def block(x, w):
        return F.dropout((x @ w).exp(), 0.5)

    x, w = trainable(16, 8), trainable(8, 128)
    compiled, saved = Compiled(lambda x, w: checkpoint(block, x, w, use_reentrant=False)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = compiled(x, w)
    y.sum().backward()
    assert sorted(saved) == [1, x.numel(), w.numel()]
    assert_close(x.grad, y.detach() @ w.detach().t())
    assert not compiled.fallbacks


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(20, 600), nn.Linear(600, 600), nn.Linear(600, 600)])

    def forward(self, x):
        for layer in self.layers:
            x = F.gelu(layer(x))
        return x


def train_on_a_rank(rank, rendezvous):
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mine, x = Wide(), finite(2, 16, 20)
    theirs = copy.deepcopy(mine)
    parallel = nn.parallel.DistributedDataParallel(mine, bucket_cap_mb=1)  # Dynamo cuts the graph at each bucket.
    compiled = Compiled(parallel, fullgraph=False)
    for _ in range(2):
        compiled(x[rank]).exp().mean().backward()
        theirs(x).exp().mean().backward()
    assert_same_gradients(mine, theirs)
    assert len(compiled.compilations) > 2, len(compiled.compilations)
    assert not compiled.fallbacks
    distributed.destroy_process_group()


def test_ddp_over_gloo(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(train_on_a_rank, (tmp_path / "rendezvous",), nprocs=2, start_method="spawn")


def dropout_step(rate):
    return lambda x: F.dropout(x.tanh(), rate).sum()


SWEEPS = {
    "dropout rates": lambda run, rate: run(dropout_step(rate), trainable(9, 131)).backward(),
    "step sizes": lambda run, size: run(lambda w, g, s: w - s * g.sin(), finite(3, 133), finite(3, 133), size),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_ten_floats_build_their_kernels_once_and_all_run_them(name):
    compiled = Compiled(lambda function, *args: function(*args), dynamic=None)
    values = [0.05 * k for k in range(1, 11)]
    with torch._dynamo.config.patch(recompile_limit=32):
        SWEEPS[name](compiled, values[0])
        built = {kernel.name for kernel in compiled.report.kernels}
        for value in values[1:]:
            SWEEPS[name](compiled, value)
            assert set(computing_operators(lambda value=value: SWEEPS[name](compiled, value))).isdisjoint(
                {"aten::tanh", "aten::sin"}
            )
    assert {kernel.name for kernel in compiled.report.kernels} == built
