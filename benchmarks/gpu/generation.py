"""A few steps of generation: the engine's, and those of the model's own code over a static cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from torchkiln.torch_ext import Engine

from .. import accuracy, contestants

_PROMPT = list(range(3, 11))


def _generate(forward: Callable[..., Any], cache: Any, prompt: torch.Tensor, steps: int) -> None:
    """As in the engine, each token reaches the host before the next step."""
    cache.reset()
    ids = prompt
    for _ in range(steps):
        ids = prompt.new_tensor([[forward(ids).argmax().item()]])


def prepare(device: torch.device, modes: Sequence[str], steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Fills `steps`, and returns the engine's errors. The model has the width of SmolLM2-360M, or is tiny on a CPU."""
    width, layers, tokens = (960, 8, 16) if device.type == "cuda" else (60, 1, 2)
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": width * 8 // 3, "vocab_size": width * 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=15, num_key_value_heads=5)
    model: Any = transformers.LlamaForCausalLM(config).eval()
    prompt, errors = torch.tensor([_PROMPT], device=device), {}
    expected = model.to(device)(prompt).logits[0]

    def own_code(backend: str | None, **settings: Any) -> Callable[[], None]:
        cache = transformers.StaticCache(config, len(_PROMPT) + tokens)
        model(prompt, past_key_values=cache)  # Its tensors are made here, outside any graph.
        forward = contestants.prepare(lambda ids: model(ids, past_key_values=cache).logits[0, -1], backend, **settings)
        return functools.partial(_generate, forward, cache, prompt, tokens)

    steps["eager"] = own_code(None)
    for mode in modes:
        steps[f"inductor {mode}"] = own_code("inductor", mode=mode, dynamic=False)
        engine = Engine(model, {"mode": mode, "target": "triton"}, cache_dtype=torch.float32)
        steps[f"kiln {mode}"] = functools.partial(engine.generate, _PROMPT, tokens, stop_ids=[], draft=None)
        errors[f"kiln {mode}"] = accuracy.relative_error(engine.logits(_PROMPT).to(device), expected)
    for step in steps.values():
        step()
    return errors
