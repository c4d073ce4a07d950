"""The whole pipeline on the kinds of graph that AOTAutograd hands over."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch.utils.checkpoint import checkpoint

from torchkiln.torch_ext.graph.pipeline import FOR_INFERENCE, PASS_NAMES, optimize

from ..tensors import finite, floats
from .harness import check, compare, run_passes, trace


def compile_with_passes(function, partition=min_cut_rematerialization_partition, **options):
    """Optimize the joint graph and each half, and run them in ATen. Also gives the outcomes, as they come."""
    outcomes = []

    def compile_half(module, inputs):
        outcomes.append(run_passes(module))

        def run(args):
            return module(*args)

        run._boxed_call = True
        return run

    def split(module, *args, **kwargs):
        outcomes.append(run_passes(module))
        return partition(module, *args, **kwargs)

    backend = aot_autograd(fw_compiler=compile_half, partition_fn=split, keep_inference_input_mutations=True)
    return torch.compile(function, backend=backend, fullgraph=True, **options), outcomes


def busy(x):
    y = torch.cat((x * 1).chunk(2, 1), 1).view(-1).view(x.shape) ** 2 / 4
    z = (y.t().abs().t() + x[0].expand(x.shape).neg())[1:] * (torch.ones(()) + 1)
    return torch.stack([z, z]).sum(0) + torch.cat([z, z]).sum(0) + torch.zeros_like(z)


def test_records():
    module = trace(lambda x: (x * 1).sin() + x.sin(), floats(4))
    records = optimize(module, later=FOR_INFERENCE)
    assert {record.name for record in records} == set(PASS_NAMES)
    assert [dict(record.rewrites) for record in records if record.rewrites] == [
        {"multiply_by_unit": 1},
        {"merge_duplicate": 1},
    ]
    assert [record.nodes_before for record in records[1:]] == [record.nodes_after for record in records[:-1]]
    assert (records[0].nodes_before, records[-1].nodes_after) == (6, 4)


@pytest.mark.parametrize("name", PASS_NAMES)
def test_any_pass_can_be_disabled(name):
    module = trace(busy, finite(4, 6))
    assert name not in [record.name for record in optimize(module, [name])]
    module.recompile()
    compare(module, busy, [finite(4, 6)], tolerance=1e-6)


def test_stack_shares_a_cat():
    outcome = check(lambda x, y: torch.stack([x, y], 1).amax(1) + torch.cat([x, y], -1).amax(), *[finite(4, 6)] * 2)
    assert outcome.calls.count("cat") == 1


def test_inverse_transposes_cancel():
    assert check(lambda x: x.t().relu().neg().t().cumsum(0), floats(4, 6)).calls == ["relu", "neg", "cumsum"]


def test_symbolic_sizes_gain_no_guards():
    module = trace(busy, finite(5, 8), symbolic=True)
    shape_env = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    outcome = run_passes(module)
    assert shape_env.guards == guards
    assert {"multiply_by_unit", "cat_of_split", "power_to_product", "sink_permute"} <= set(outcome.rewrites)
    for shape in (5, 8), (7, 12):
        compare(module, busy, [finite(*shape)], tolerance=1e-6)


def test_slice_that_is_whole_at_one_size_only():
    def head(x):
        return x[:8].sin()

    outcome = check(head, finite(9), symbolic=True)
    compare(outcome.module, head, [finite(12)])


def test_dynamic_shapes_compile_once():
    compiled, outcomes = compile_with_passes(busy, dynamic=True)
    for shape in (5, 8), (7, 12):
        torch.testing.assert_close(compiled(finite(*shape)), busy(finite(*shape)))
    assert len(outcomes) == 1
    assert outcomes[0].rewrites["detach_fill"] + outcomes[0].rewrites["fold_uniform"]


def gradient(function, *args):
    weight = finite(4, 6).requires_grad_()
    result = function(weight, *args)
    result.mul_(2)  # Fails if the output is saved for the backward pass, or is a view.
    result.sum().backward()
    return result, weight.grad


@pytest.mark.parametrize("partition", [default_partition, min_cut_rematerialization_partition])
def test_joint_graph(partition):
    def function(weight):
        return (busy(weight) * torch.tensor([1.0, 2, 3, 4, 5, 6])).exp().clone()

    compiled, outcomes = compile_with_passes(function, partition)
    torch.testing.assert_close(gradient(compiled), gradient(function))
    assert outcomes[0].rewrites["multiply_by_unit"]


def test_backward_pass_sees_the_input_as_it_was():
    def function(weight, state):
        result = weight * state.clone()
        state.add_(1)
        return result

    compiled, _ = compile_with_passes(function, default_partition)
    states = finite(4, 6), finite(4, 6)
    torch.testing.assert_close(gradient(compiled, states[0]), gradient(function, states[1]))
    torch.testing.assert_close(*states)


def test_checkpointed_work_is_not_shared():
    def function(weight):
        return checkpoint(lambda x: x.sin().cos(), weight, use_reentrant=False) * weight.sin()

    compiled, outcomes = compile_with_passes(function)
    torch.testing.assert_close(gradient(compiled), gradient(function))
    sines = outcomes[0].module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    assert len({node.meta.get("ac_graph_id") for node in sines}) == 2


def test_opaque_operators_keep_their_operands():
    @torch.library.custom_op("kiln_graph_tests::accumulate", mutates_args=["total"])
    def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
        total.add_(x)

    def function(x):
        total = x.clone()
        accumulate(total, x * 1)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (total * 1,)), x.clone()

    compiled, _ = compile_with_passes(function)
    xs = finite(4, 6), finite(4, 6)
    torch.testing.assert_close(compiled(xs[0]), function(xs[1]))
    torch.testing.assert_close(*xs)


def test_functionalized_stores():
    def function(x, y):
        x[1:3] = y[:2].sin()
        x[1:3] = y[2:]
        return x.cos()

    compiled, outcomes = compile_with_passes(function)
    xs = finite(4, 6), finite(4, 6)
    torch.testing.assert_close(compiled(xs[0], floats(4, 6)), function(xs[1], floats(4, 6)), equal_nan=True)
    torch.testing.assert_close(*xs)
    assert "sin" not in outcomes[0].calls
    assert outcomes[0].calls.count("slice_scatter") == 1


def test_sinking_a_chain_of_transposes_takes_linear_work():
    def function(x):
        for _ in range(12):
            x = x.permute(1, 2, 0).neg().transpose(0, 1).relu()
        return x.flip(0)

    assert check(function, floats(2, 3, 4), only="sink").rewrites["sink_permute"] == 24
