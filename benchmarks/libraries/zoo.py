"""Architectures at their real widths, with random weights. Stacks of equal layers are cut to two."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import timm
import torch
import transformers
from torch import Tensor, nn

_TOKENS, _LAYERS = 128, 2
_DEPTHS = "num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"


class Case(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _pictures(side: int = 224, channels: int = 3) -> Tensor:
    return torch.randn(1, channels, side, side)


def _model(kind: str, head: str = "AutoModel", **settings: Any) -> nn.Module:
    """The defaults of a configuration are those of a released checkpoint."""
    defaults = transformers.AutoConfig.for_model(kind)
    depths = {name: _LAYERS for name in _DEPTHS if hasattr(defaults, name) and not hasattr(defaults, "depths")}
    config = transformers.AutoConfig.for_model(kind, **depths | settings)
    config.use_cache = False
    return getattr(transformers, head).from_config(config)


def _tokens(padded: bool = True) -> dict[str, Tensor]:
    mask = torch.arange(_TOKENS).lt(_TOKENS - 16 * padded).long()
    return {"input_ids": torch.randint(1000, 20_000, (1, _TOKENS)), "attention_mask": mask[None]}


def encoder(kind: str, **settings: Any) -> Case:
    return Case(_model(kind, **settings), (), _tokens())


def causal(kind: str, **settings: Any) -> Case:
    return Case(_model(kind, "AutoModelForCausalLM", **settings), (), _tokens(padded=False))


def translator(kind: str, **settings: Any) -> Case:
    return Case(_model(kind, **settings), (), {**_tokens(), "decoder_input_ids": torch.randint(1000, 20_000, (1, 32))})


def vision(kind: str, **settings: Any) -> Case:
    return Case(_model(kind, **settings), (_pictures(),), {})


def whisper() -> Case:
    return Case(_model("whisper"), (torch.randn(1, 80, 3000),), {"decoder_input_ids": torch.randint(1000, (1, 32))})


def clip() -> Case:
    towers: dict[str, Any] = {name: {"num_hidden_layers": _LAYERS} for name in ("text_config", "vision_config")}
    return Case(_model("clip", **towers), (), {"input_ids": torch.randint(1000, (4, 32)), "pixel_values": _pictures()})


def from_timm(name: str, **settings: Any) -> Case:
    model = timm.create_model(name, **settings)
    # Untrained statistics let the signal die away layer by layer, and the result check would compare only biases.
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.ones_(norm.weight)
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return Case(model, (_pictures(),), {})


def stable_diffusion_unet() -> Case:
    model = diffusers.UNet2DConditionModel(layers_per_block=1, cross_attention_dim=768)
    return Case(model, (_pictures(32, 4), torch.tensor([500]), torch.randn(1, 77, 768)), {})


def ddpm_unet() -> nn.Module:
    """That of DDPM on CIFAR-10."""
    down, up = (["DownBlock2D"] * 4, ["UpBlock2D"] * 4)
    down[1], up[2] = "AttnDownBlock2D", "AttnUpBlock2D"
    widths = 128, 256, 256, 256
    return diffusers.UNet2DModel(32, block_out_channels=widths, down_block_types=down, up_block_types=up)


def dit() -> Case:
    model = diffusers.DiTTransformer2DModel(num_layers=_LAYERS)
    return Case(model, (_pictures(32, 4), torch.tensor([500]), torch.tensor([7])), {})


def vae() -> Case:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return Case(diffusers.AutoencoderKL(block_out_channels=(128, 256, 512, 512), **blocks), (_pictures(128),), {})


def _widths(hidden: int, intermediate: int, heads: int, key_heads: int | None = None) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads}
    return sizes | ({"num_key_value_heads": key_heads} if key_heads else {})


_case = functools.partial
ARCHITECTURES: dict[str, Callable[[], Case]] = {
    **{kind: _case(encoder, kind) for kind in ("bert", "roberta", "electra", "mpnet", "modernbert", "mobilebert")},
    "albert": _case(encoder, "albert", **_widths(768, 3072, 12)),
    "deberta-v3": _case(
        encoder,
        "deberta-v2",
        **_widths(768, 3072, 12),
        relative_attention=True,
        position_buckets=256,
        pos_att_type="p2c|c2p",
    ),
    **{kind: _case(causal, kind) for kind in ("gpt2", "opt")},
    "bloom": _case(causal, "bloom", hidden_size=1024, n_head=16, vocab_size=32_000),
    "pythia": _case(causal, "gpt_neox", **_widths(768, 3072, 12)),
    "smollm2": _case(causal, "llama", **_widths(960, 2560, 15, 5), vocab_size=49_152),
    "qwen3": _case(causal, "qwen3", **_widths(1024, 3072, 16, 8), vocab_size=32_000),
    "gemma3": _case(causal, "gemma3_text", **_widths(640, 2048, 4, 1), vocab_size=32_000),
    "phi": _case(causal, "phi"),
    "granite-moe": _case(
        causal, "granitemoe", **_widths(1024, 512, 16, 8), num_local_experts=32, num_experts_per_tok=8
    ),
    **{kind: _case(translator, kind) for kind in ("t5", "bart")},
    "whisper": whisper,
    "wav2vec2": lambda: Case(_model("wav2vec2"), (torch.randn(1, 32_000),), {}),
    "clip": clip,
    **{kind: _case(vision, kind) for kind in ("vit", "dinov2", "segformer")},
    "swin": _case(vision, "swin", depths=[_LAYERS] * 4),
    "videomae": lambda: Case(_model("videomae", num_frames=4), (torch.randn(1, 4, 3, 224, 224),), {}),
    **{
        name: _case(from_timm, name)
        for name in ("resnext26ts", "vgg11", "mobilenetv2_100", "efficientnet_b0", "regnety_008", "repvgg_a0")
    },
    "convnext": _case(from_timm, "convnext_tiny", depths=[_LAYERS] * 4, ls_init_value=0.5),
    "poolformer": _case(from_timm, "poolformer_s12"),
    "mixer": lambda: Case(timm.models.MlpMixer(num_blocks=_LAYERS, embed_dim=768, num_classes=0), (_pictures(),), {}),
    "eva02": _case(from_timm, "eva02_small_patch14_224", depth=_LAYERS),
    "mobilevit": _case(from_timm, "mobilevit_xxs"),
    "sd-unet": stable_diffusion_unet,
    "ddpm-unet": lambda: Case(ddpm_unet(), (_pictures(32), torch.tensor([500])), {}),
    "dit": dit,
    "vae": vae,
}


def build(name: str) -> Case:
    torch.manual_seed(0)
    case = ARCHITECTURES[name]()
    case.model.eval()
    return case
