"""`compile_module` under the libraries that `torch.compile` does not reach."""

import copy
import pickle
import types

import pytest
import torch
import transformers
from torch import nn

from benchmarks.operators import computing_operators
from torchkiln.torch_ext import compile_module

from .harness import assert_close

pytestmark = pytest.mark.slow

PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm", "aten::linear", "aten::matmul", "aten::mkldnn_rnn_layer"}


def products_in_eager(call):
    call()
    return {name for name in computing_operators(call) if name in PRODUCTS}


@torch.no_grad()
def test_generate_reaches_the_encoder_and_the_decoder():
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **sizes)).eval()
    ids, settings = torch.randint(2, 50, (1, 6)), {"min_new_tokens": 12, "max_new_tokens": 12}
    expected = model.generate(ids, **settings)
    assert products_in_eager(lambda: model.generate(ids, **settings)) and compile_module(model) is model
    assert not products_in_eager(lambda: model.generate(ids, **settings))
    assert torch.equal(model.generate(ids, **settings), expected)


def test_checkpointed_layers_are_compiled():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).train()
    twin, ids = copy.deepcopy(model), torch.randint(50, (2, 6))
    compile_module(model).gradient_checkpointing_enable()
    for each in model, twin:
        each.get_input_embeddings().requires_grad_(False)  # As under LoRA.
        each(ids, labels=ids).loss.backward()
    for mine, theirs in [*zip(model.parameters(), twin.parameters())][1:]:
        assert_close(mine.grad, theirs.grad)
    assert not products_in_eager(lambda: model(ids, labels=ids).loss.backward())


@torch.no_grad()
def test_a_pipeline_its_parts_hooks_and_copies():
    model, x, seen = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4)), torch.randn(3, 2, 4), []
    expected, names = model(x)[0], list(model.state_dict())
    compile_module(types.SimpleNamespace(model=model, name="no module"))
    assert not products_in_eager(lambda: (model(x), model.forward(x))) and list(model.state_dict()) == names
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin[0].weight.zero_()
        assert not torch.allclose(twin(x)[0], expected)
    model.register_forward_hook(lambda *_: seen.append(1))
    assert_close(model(x)[0], expected)
    assert seen


@torch.no_grad()
def test_equal_layers_may_differ_in_their_hooks():
    layers = compile_module(nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    layers[1][0].register_forward_hook(lambda module, args, result: result * 0)
    assert [bool(layer(torch.ones(4)).any()) for layer in layers] == [True, False]


def test_mistakes_are_named_at_once():
    with pytest.raises(TypeError, match="not a function"):
        compile_module(lambda x: x)
    with pytest.raises(ValueError, match="Unknown kiln option 'quantise'"):
        compile_module(nn.Linear(2, 2), {"quantise": "int8"})
