"""A Llama model of transformers in llama.cpp's format. Needs the package `gguf`."""

import json
from pathlib import Path
from typing import Any

import gguf


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """Without a tokenizer, the file's size is that of the weights, as ours is."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2" if tokenizer else "none")
    if tokenizer:
        _add_tokenizer(writer, tokenizer)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    for key, attribute in {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "block_count": "num_hidden_layers",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "layer_norm_rms_eps": "rms_norm_eps",
    }.items():
        getattr(writer, f"add_{key}")(getattr(config, attribute))
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # Its rotary pairs are neighbours, not half a head apart.
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(f"{names.get_name(name.removesuffix('.weight'))}.weight", weight.float().numpy())
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    """One that splits text as SmolLM's does."""
    ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in ids])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
