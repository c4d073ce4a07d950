import torch

from torchkiln.torch_ext.graph.nodes import base_of, is_pure, is_random, is_view, source_line, weight_only_nodes

from ..tensors import finite
from .harness import aten, run_passes, trace


def nodes_of(function, *args):
    return {node.name: node for node in trace(function, *args).graph.nodes}


def test_views_lead_to_their_base():
    nodes = nodes_of(lambda x: (aten._unsafe_view(x.sin(), [2, 12]).unbind()[1].split(6)[0], x.max(0)), finite(4, 6))
    piece, (values, _) = nodes["getitem_2"], nodes["max_1"].users
    assert is_view(piece)
    assert base_of(piece) is nodes["sin"]
    assert not is_view(values)
    assert base_of(values) is values


def test_purity():
    def function(x):
        aten._assert_async(x.any())
        aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)
        aten.native_dropout(x, 0.5, True)
        return x.copy_(torch.rand_like(x))

    calls = [node for node in nodes_of(function, finite(1, 2, 4, 8)).values() if node.op == "call_function"]
    assert [node.name for node in calls if is_random(node)] == ["native_dropout", "rand_like"]
    assert [node.name for node in calls if not is_pure(node)] == [
        "_assert_async",
        "native_dropout",
        "rand_like",
        "copy_",
    ]


def test_weight_only_nodes():
    def function(x, weight, state):
        state.copy_(state.cos())
        return x @ (weight.t() * torch.ones(4)), torch.rand_like(weight).exp()

    nodes = nodes_of(function, finite(2, 6), finite(4, 6), finite(3))
    found = weight_only_nodes(nodes["mm"].graph, [nodes["weight_1"], nodes["state_1"]])
    assert {node.name for node in found} == {"t", "ones", "mul"}


def test_source_line_is_the_users_and_survives_rewrites():
    module = trace(lambda x: x**2, finite(4))
    _, power, _ = module.graph.nodes
    assert source_line(power) is None
    inside_torch = f'  File "{torch.nn.functional.__file__}", line 9, in relu\n    return torch.relu(input)\n'
    power.meta["stack_trace"] = inside_torch
    assert source_line(power).endswith("functional.py:9: return torch.relu(input)")
    outer, inner = (
        '  File "main.py", line 1, in run\n',
        '  File "model.py", line 7, in forward\n    y = x**2\n    ^^^^\n',
    )
    power.meta["stack_trace"] = outer + inner + inside_torch
    _, product, _ = run_passes(module).module.graph.nodes
    assert product is not power
    assert source_line(product) == "model.py:7: y = x**2"
