"""Real models whose sizes change from call to call."""

import pytest
import torch
import transformers
from torch import nn

from benchmarks import accuracy, workloads

from .harness import Compiled

pytestmark = pytest.mark.slow


@torch.no_grad()
def test_one_build_of_minilm_serves_every_batch_size_and_length():
    model, _ = workloads.build("minilm-b1-s16")
    compiled = Compiled(model, dynamic=True)
    for batch, length in (4, 24), (2, 2), (3, 77), (9, 130):
        ids, mask = torch.randint(1000, 20_000, (batch, length)), torch.ones(batch, length, dtype=torch.long)
        mask[0, length // 2 :] = 0
        assert accuracy.relative_error(compiled(ids, mask), model(ids, mask)) <= 1e-4
    assert len(compiled.compilations) == 1
    assert not compiled.fallbacks


@torch.no_grad()
def test_generating_with_a_cache_gives_eagers_tokens_from_a_few_builds():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompts = [torch.randint(1000, 20_000, (1, length)) for length in (7, 12, 3)]

    def generate():
        settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist() for ids in prompts]

    expected = generate()
    compiled = Compiled(model.forward, dynamic=None, fullgraph=False)
    model.forward = compiled.compiled
    assert generate() == expected
    # The prompt and a step, each first at one size and then at any. Torch 2.11 breaks each into two graphs.
    assert (built := len(compiled.compilations)) <= 8
    prompts.append(torch.randint(1000, 20_000, (1, 30)))
    generate()
    assert len(compiled.compilations) == built
    assert not compiled.fallbacks


def test_unpadded_convolutions_at_any_image_size():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(4, 4, 3))
    compiled = Compiled(model, dynamic=True)
    for shape in (2, 3, 40, 38), (5, 3, 57, 30):
        compiled.check(torch.randn(shape))
    assert not compiled.fallbacks


def test_a_jagged_tensor():
    x = torch.nested.nested_tensor([torch.randn(3, 20), torch.randn(5, 20)], layout=torch.jagged)
    assert torch.equal(Compiled(lambda x: x.relu() * 2)(x).values(), x.values().relu() * 2)
