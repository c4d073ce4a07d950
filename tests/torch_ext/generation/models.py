"""Small models with random weights, and what eager makes of them."""

import tokenizers
import torch
import transformers

VOCABULARY = 211
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 400,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWS = {**GROUPED, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
SEQ2SEQ = {
    "encoder_layers": 1,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 96,
    "decoder_start_token_id": 1,
}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
CAUSAL = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 20},
    "qwen2": GROUPED,
    "qwen3_moe": {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma4_text": {
        **WINDOWS,
        "layer_types": WINDOWS["layer_types"] * 2,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "global_head_dim": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "phi3": {"original_max_position_embeddings": 200, "rope_parameters": LONG_ROPE},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "olmo2": {},
    "gpt_oss": {**WINDOWS, **EXPERTS},
}
ENCODER_DECODER = {
    "t5": {
        "num_decoder_layers": 2,
        "d_kv": 16,
        "d_ff": 96,
        "decoder_start_token_id": 0,
        "relative_attention_max_distance": 20,
    },
    "bart": SEQ2SEQ,
    "whisper": {**SEQ2SEQ, "max_source_positions": 50, "max_target_positions": 100, "begin_suppress_tokens": None},
}


def make(name, **settings):
    """The weights are large enough for positions and attention to matter."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | (CAUSAL | ENCODER_DECODER).get(name, {}) | settings)
    kind = "SpeechSeq2Seq" if name == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config, attn_implementation="eager").eval()
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * 0.15 + (weight.data if weight.ndim == 1 else 0)
    return model


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, [length], generator=generator).tolist() for length in lengths]


@torch.no_grad()
def logits(model, ids, source=None):
    if source is None:
        return model(torch.tensor([ids]), use_cache=False).logits[0].float()
    return model(torch.as_tensor(source)[None], decoder_input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def assert_greedy(model, prompt, result, count):
    """Each new token is eager's first choice after the ones before it."""
    source, start = (
        (prompt, [model.config.decoder_start_token_id]) if model.config.is_encoder_decoder else (None, prompt)
    )
    assert len(result) == count
    assert logits(model, start + result[:-1], source)[-count:].argmax(1).tolist() == result


TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('No such role') }}{% endif %}
{{ message.role | tojson }}:{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}"assistant":{% endif %}"""


def write_checkpoint(folder, **settings):
    """Its tokens are bytes, so that a character may take several."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: n for n, name in enumerate(names)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **special)
    model = make("llama", vocab_size=len(names), num_hidden_layers=1, **settings)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model, tokenizer
