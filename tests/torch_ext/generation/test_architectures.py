"""In float32 an engine gives eager's tokens, however its sequences come to share steps and pages."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from torchkiln.torch_ext import Engine, calibrate

from . import models
from .models import assert_greedy, make, prompts

pytestmark = pytest.mark.slow

COUNT = 24


def generate(engine, given, **settings):
    return engine.generate(given, COUNT, stop_ids=[], **settings)


@pytest.mark.parametrize("name", [*models.CAUSAL, *models.ENCODER_DECODER])
def test_greedy_tokens_are_eagers(name, tmp_path, two_threads):
    model = make(name)
    engine, [prefix, *endings] = Engine(model), prompts(40, 1, 7, 16, 130)
    given = [*endings, *(prefix + each for each in endings[:3])]
    given = list(torch.randn(5, 80, 100)) if name == "whisper" else given
    alone = [generate(engine, each, draft=None) for each in given]
    for prompt, result in zip(given, alone):
        assert_greedy(model, prompt, result, COUNT)
    assert generate(engine, given) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: list(engine.stream(each, COUNT, stop_ids=[])), given)) == alone
    engine.save(tmp_path / "model.kiln")
    small = Engine.load(tmp_path / "model.kiln", cache_bytes=11 * engine._page_bytes)
    assert generate(small, given) == alone
    assert small.free_cache_tokens == small.cache_tokens == 176
    source = given[-1] if model.config.is_encoder_decoder else None
    torch.testing.assert_close(
        engine.logits(prefix, source), models.logits(model, prefix, source), atol=2e-4, rtol=1e-4
    )
    # One native call does it all.
    assert engine._programs.step.__code__.co_names.count("native") == 1
    assert not any(isinstance(each, torch._ops.OpOverload) for each in engine._programs.step.__globals__.values())


@pytest.mark.parametrize(("option", "error"), [(None, 0.02), ("int8", 0.04), ("int4", 0.5), ("calibrated", 0.5)])
def test_in_few_bits_a_result_does_not_depend_on_its_company_at_all(option, error, two_threads):
    model, [long, other] = make("llama", tie_word_embeddings=True).bfloat16(), prompts(300, 50)
    if option == "calibrated":
        option = calibrate(model, [{"input_ids": torch.tensor([long]), "use_cache": False}], quantize="int4")
    engine, expected = Engine(model, {"quantize": option}), models.logits(copy.deepcopy(model).float(), long)
    found = engine.logits(long)
    assert found.dtype == torch.float32 and 0 < torch.dist(found, expected) < error * expected.norm()
    assert torch.equal(found[:77], engine.logits(long[:77]))
    settings = {"temperature": 1, "seed": 5, "logprobs": 3}
    alone = generate(engine, long, draft=None, **settings)
    assert generate(engine, [other, long, long[:100]], **settings)[1] == alone


def test_a_weight_that_is_not_quantized_is_named_at_every_start(tmp_path):
    make("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match=r"model\.embed_tokens\.weight, 13,504 weights in float32"):
            Engine.from_pretrained(tmp_path, {"quantize": "int8"})


def test_a_float32_model_from_a_half_checkpoint_is_stored_in_16_bits(tmp_path):
    model, [ids] = make("llama", tie_word_embeddings=True).half().float(), prompts(20)
    model.model.layers[0].mlp.down_proj.weight.data[-1, -1] = 1 + 2**-12
    engine = Engine(model)
    torch.testing.assert_close(engine.logits(ids), models.logits(model, ids), atol=2e-5, rtol=1e-5)
    large = [each.dtype for each in engine._programs.contents.tensors.values() if each.ndim == 4]
    assert large.count(torch.float32) == 1 and large.count(torch.float16) == len(large) - 1 > 8


class Counting(torch.nn.Module):
    def forward(self, x):
        places, order = (torch.arange(x.shape[1]) for _ in range(2))
        return x[:, order] * (places + 1).log()[:, None]


def test_a_count_of_tokens_gives_positions_unless_it_picks_rows():
    model, given = with_mlp(Counting()), prompts(5, 40)
    for prompt, result in zip(given, generate(Engine(model), given)):
        assert_greedy(model, prompt, result, COUNT)


def test_the_model_is_left_as_it_was_and_may_change():
    model, [ids] = make("llama").train(), prompts(9)
    before = copy.deepcopy(model)
    engine = Engine(model)
    assert model.training and model.config.to_dict() == before.config.to_dict()
    assert model.config._attn_implementation == "eager"
    assert torch.equal(models.logits(model, ids), models.logits(before, ids))
    expected = engine.logits(ids)
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(engine.logits(ids), expected)


def test_whisper_picks_a_language_and_keeps_to_its_rules():
    model = make("whisper")
    rules = {"lang_to_id": {"<|en|>": 200, "<|de|>": 201}, "task_to_id": {"transcribe": 202}, "is_multilingual": True}
    rules |= {
        "no_timestamps_token_id": 203,
        "suppress_tokens": list(range(100, 211)),
        "begin_suppress_tokens": list(range(50)),
    }
    vars(model.generation_config).update(rules, _from_model_config=False)
    engine, audio = Engine(model), torch.randn(12_000).numpy() / 4
    features = transformers.WhisperFeatureExtractor(chunk_length=1)(audio, sampling_rate=16_000, return_tensors="pt")
    for language in None, "en", "de":
        expected = model.generate(features.input_features, language=language, task="transcribe", max_new_tokens=8)
        assert engine.generate(audio, 8, language=language) == expected[0].tolist()
    assert engine.generate(audio, 8, decoder_prompt=[1, 201, 202, 203]) == expected[0].tolist()
    with pytest.raises(TypeError, match="one channel"):
        engine.generate(torch.zeros(800, 2))
    for prompt, settings, cause in [
        (torch.zeros(16_001), {}, "past the context of 1 s"),
        (torch.zeros(0), {}, "empty"),
        (audio, {"language": "xx"}, "no language 'xx'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.generate(prompt, **settings)


def test_the_triton_target(tmp_path):
    pytest.importorskip("triton")
    model, given = make("llama", num_hidden_layers=1), prompts(3, 18)
    engine = Engine(model, {"target": "triton"})
    for prompt, result in zip(given, engine.generate(given, 3, stop_ids=[])):
        assert_greedy(model, prompt, result, 3)
    with pytest.raises(ValueError, match="C\\+\\+ on the CPU"):
        engine.save(tmp_path / "model.kiln")


class Blurring(torch.nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def with_mlp(module):
    model = make("llama", num_hidden_layers=1)
    model.model.layers[0].mlp = module
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: make("mamba"), "MambaForCausalLM: its .* layers have a state"),
        (lambda: make("bloom"), "BloomForCausalLM: its attention does not go through"),
        (lambda: make("bert"), "BertLMHeadModel: its decoder's attention is not causal"),
        (lambda: with_mlp(Blurring()), "LlamaForCausalLM: its tokens depend on their neighbours"),
        (lambda: with_mlp(Branching()), "LlamaForCausalLM: tracing it failed"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(model, cause):
    with pytest.raises(ValueError, match=f"Engine cannot serve {cause}"):
        Engine(model())


def test_what_is_no_language_model_is_refused():
    with pytest.raises(TypeError, match="not a Linear"):
        Engine(torch.nn.Linear(2, 2))
