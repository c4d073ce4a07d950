"""Reads a transformers model's settings, and makes the copy of it that is traced."""

import copy
import itertools
import sys
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .attention import IMPLEMENTATION, Unservable

_UNSTATED_CONTEXT, _UNSTATED_SOURCE = 1 << 16, 1 << 12  # Relative positions have no limit of their own.
_STATEFUL_LAYERS = "linear", "mamba", "conv", "recurrent", "hybrid"


def require_servable(kind: type, config: Any) -> None:
    """All that the class and the settings show, so that it can be asked before any weight is read."""
    layers = getattr(config.get_text_config(decoder=True), "layer_types", None) or ()
    stateful = next((each for each in layers if any(word in each for word in _STATEFUL_LAYERS)), None)
    if stateful or getattr(kind, "_is_stateful", False):
        raise Unservable(f"its {stateful or 'recurrent'} layers have a state that is no key-value cache")
    homes = (vars(sys.modules[each.__module__]) for each in kind.__mro__ if PreTrainedModel in each.__mro__[1:])
    if not config.sub_configs and not any("ALL_ATTENTION_FUNCTIONS" in home for home in homes):
        raise Unservable("its attention does not go through transformers' AttentionInterface")


def traceable_copy(model: Any) -> Any:
    """It shares the weights, and has our attention and rotary embeddings that do not follow the length."""
    shared = {id(each): each for each in itertools.chain(model.parameters(), model.buffers())}
    copied = copy.deepcopy(model, shared).eval()
    for module in copied.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "_attn_implementation"):
            config._attn_implementation, config._experts_implementation = IMPLEMENTATION, "grouped_mm"
            config.output_hidden_states = config.output_router_logits = False
        if _steady_lengths(module):
            for name, frequencies in list(module.named_buffers(recurse=False)):
                if name.endswith("original_inv_freq"):  # A long input may have changed those in use.
                    setattr(module, name.replace("original_", ""), frequencies)
            kinds = module.rope_type
            module.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
    return copied


def _steady_lengths(module: nn.Module) -> list[int]:
    """Of a rotary embedding whose frequencies change with the length: how far they stay as they are."""
    kinds, lengths = getattr(module, "rope_type", {}), []
    for layers, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            settings: Any = module.config.rope_parameters  # type: ignore[union-attr]
            lengths.append((settings[layers] if layers else settings)["original_max_position_embeddings"])
        elif "dynamic" in kind:
            lengths.append(module.original_max_seq_len)
    return lengths


def context_of(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    stated = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    limits = [stated or _UNSTATED_CONTEXT, getattr(config, "attention_chunk_size", None) or sys.maxsize]
    return int(min(*limits, *(length for module in model.modules() for length in _steady_lengths(module)), sys.maxsize))


def source_limit_of(model: Any) -> int:
    return getattr(model.get_encoder().config, "max_position_embeddings", None) or _UNSTATED_SOURCE


def audio_shape_of(model: Any) -> list[int] | None:
    """An encoder of Whisper's kind takes a spectrogram of one size, which its convolutions halve."""
    if model.main_input_name == "input_ids":
        return None
    if model.main_input_name != "input_features" or not hasattr(model.config, "num_mel_bins"):
        raise Unservable(f"it takes {model.main_input_name}, and not tokens or a spectrogram of a fixed size")
    return [model.config.num_mel_bins, 2 * model.config.max_source_positions]


def token_rules(model: Any) -> dict[str, Any]:
    """The fields of a description that come from the generation config."""
    vocabulary = model.config.get_text_config(decoder=True).vocab_size

    def setting(name: str) -> Any:
        found = getattr(model.generation_config, name, None)
        return getattr(model.config.get_text_config(decoder=True), name, None) if found is None else found

    def ids(name: str) -> list[int]:
        given = [found] if isinstance(found := setting(name), int) else found or []
        return [each for each in given if 0 <= each < vocabulary]

    rules: dict[str, Any] = {"stop_ids": ids("eos_token_id")}
    if not model.config.is_encoder_decoder:
        return rules
    if not (start := ids("decoder_start_token_id") or ids("bos_token_id") or ids("pad_token_id")):
        raise Unservable("it has no decoder_start_token_id")
    languages = {name.strip("<|>"): each for name, each in (setting("lang_to_id") or {}).items()}
    task = [setting("task_to_id")["transcribe"]] if languages else []
    choices = start, list(languages.values()), task, ids("no_timestamps_token_id"), ids("forced_bos_token_id")
    banned = [word[0] for word in setting("bad_words_ids") or () if len(word) == 1 and word[0] not in rules["stop_ids"]]
    never = {"never_ids": ids("suppress_tokens") + banned, "never_first_ids": ids("begin_suppress_tokens")}
    return rules | never | {"preamble": list(filter(None, choices)), "languages": languages}
