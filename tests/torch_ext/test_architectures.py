"""Architectures that no benchmark uses, small and with random weights. `KILN_TEST_ALL_MODELS=1` runs every one."""

import os

import pytest
import timm
import torch
import transformers

from benchmarks import accuracy

from .harness import Compiled

pytestmark = pytest.mark.slow

SMALL_VIT = {"img_size": 64, "depth": 2}
IMAGE_MODELS = {
    "vgg11_bn": {},
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "regnety_002": {},
    "resnest14d": {},
    "mobilenetv2_035": {},
    "tf_efficientnet_lite0": {},
    "ghostnet_050": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "dm_nfnet_f0": {},
    "deit_tiny_distilled_patch16_224": SMALL_VIT,
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 4, "depths": (2, 2), "num_heads": (3, 6)},
    "mixer_s32_224": {"img_size": 64},
    "poolformer_s12": {},
    "xcit_nano_12_p16_224": SMALL_VIT,
}

SIZES = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 16}
SEQUENCE_TO_SEQUENCE = {"vocab_size": 500, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
TEXT_MODELS = {
    "roberta": SIZES,
    "albert": SIZES,
    "deberta-v2": {**SIZES, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "mpnet": SIZES,
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 8},
    "qwen3": GROUPED,
    "gemma2": GROUPED,
    "gpt_neox": SIZES,
    "opt": {"vocab_size": 500, "hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 4},
    "bloom": {"vocab_size": 500, "hidden_size": 64, "n_layer": 2, "n_head": 4},
    "t5": {"vocab_size": 500, "d_model": 64, "d_ff": 96, "num_layers": 1, "num_heads": 4},
    "bart": SEQUENCE_TO_SEQUENCE,
}


def some(names, *always):
    chosen = names if os.environ.get("KILN_TEST_ALL_MODELS") else always
    return pytest.mark.parametrize("name", chosen)


@some(IMAGE_MODELS, "densenet121", "convnextv2_atto", "swin_tiny_patch4_window7_224")
@torch.no_grad()
def test_image_model(name):
    model, x = timm.create_model(name, num_classes=10, **IMAGE_MODELS[name]), torch.randn(2, 3, 64, 64)
    # Zero-initialized scales and untrained statistics would hide whole branches.
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight) * (weight.dim() == 1 or not weight.any())
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.randn(8, 3, 64, 64))
    compiled = Compiled(model.eval())
    assert accuracy.relative_error(compiled(x), model(x)) <= 1e-4
    assert not compiled.fallbacks


@some(TEXT_MODELS, "deberta-v2", "mistral", "t5")
def test_text_model_and_its_gradients(name):
    config = transformers.AutoConfig.for_model(name, use_cache=False, **TEXT_MODELS[name])
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(5, 500, (2, 19))
    mask = torch.ones_like(ids)
    mask[0, -4:] = 0
    inputs = {"input_ids": ids, "attention_mask": mask} | (
        {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    )
    compiled, weights = Compiled(model, fullgraph=False), list(model.parameters())
    actual, expected = compiled(**inputs)[0], model(**inputs)[0]
    assert accuracy.relative_error(actual, expected) <= 1e-4
    seed = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, weights, seed, materialize_grads=True) for y in (actual, expected))
    assert accuracy.relative_error(*(torch.cat([each.flatten() for each in all_]) for all_ in gradients)) <= 1e-4
    assert not compiled.fallbacks
