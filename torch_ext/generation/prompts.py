"""From what users give as a prompt to a sequence, or to a clear refusal."""

import functools
import importlib.util
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .description import Description
from .sequences import Sequence
from .settings import Settings, token_ids
from .text import Tokenizer

_FRAMES_A_SECOND, _MAX_CHANNELS = 100, 8
_MAX_CHARACTERS_A_TOKEN = 1024  # Longer text is refused without being read.


class PromptReader:
    def __init__(self, description: Description, tokenizer: Tokenizer | None) -> None:
        self.description, self.tokenizer = description, tokenizer

    def is_single(self, prompts: Any) -> bool:
        """Whether this is one prompt, and not a list of them."""
        if isinstance(prompts, Tensor | np.ndarray):
            is_stereo = self.description.audio_shape and prompts.ndim == 2 and prompts.shape[1] <= _MAX_CHANNELS
            return prompts.ndim < 2 or bool(is_stereo) or list(prompts.shape) == self.description.audio_shape
        if not isinstance(prompts, list | tuple):
            return True
        return bool(prompts) and isinstance(prompts[0], numbers.Number | Mapping)

    def read(self, prompt: Any, settings: Settings) -> tuple[Sequence, Tokenizer | None]:
        """With the tokenizer, if the result is to be text."""
        description = self.description
        if description.audio_shape:
            sequence, tokenizer = Sequence([], settings, self._features(prompt)), self.tokenizer
            sequence.source_length = description.max_source
        elif description.max_source:
            ids, tokenizer = self.ids(prompt, description.max_source)
            sequence = Sequence([], settings, torch.tensor(ids, dtype=torch.int64, device="cpu"))
        else:
            ids, tokenizer = self.ids(prompt, description.context, room=1)
            return Sequence(ids, settings), tokenizer
        sequence.prompt_length = len(settings.preamble)
        sequence.follow_preamble(settings.preamble)
        return sequence, tokenizer

    def ids(self, prompt: Any, context: int, room: int = 0) -> tuple[list[int], Tokenizer | None]:
        if not isinstance(prompt, str | list | tuple | range | Tensor | np.ndarray) or getattr(prompt, "ndim", 1) != 1:
            raise TypeError(f"A prompt is a list of token ids, a text or a list of chat messages, not {prompt!r:.60}.")
        if not len(prompt):
            raise ValueError("The prompt is empty.")
        tokenizer = self.tokenizer if (is_text := isinstance(prompt[0], str | Mapping)) else None
        if is_text and not isinstance(prompt, str) and isinstance(prompt[0], str):
            raise TypeError("A prompt is one text, not a list of them.")
        if is_text and not tokenizer:
            raise ValueError("This engine has no tokenizer, so its prompts are token ids. Pass tokenizer= to Engine.")
        if is_text and len(str(prompt)) > context * _MAX_CHARACTERS_A_TOKEN:
            raise ValueError(
                f"The prompt has {len(str(prompt)):,} characters, far past the context of {context} tokens."
            )
        if not len(ids := tokenizer.encode(prompt) if tokenizer else prompt):
            raise ValueError("The prompt is empty: it has no tokens.")
        if len(ids) + room > context:
            past = "is past" if len(ids) > context else "leaves no room for another in"
            raise ValueError(f"The prompt has {len(ids):,} tokens, which {past} the context of {context}.")
        return token_ids(ids, self.description.vocabulary, "The prompt").tolist(), tokenizer

    def _features(self, prompt: Any) -> Tensor:
        shape = self.description.audio_shape
        audio = torch.as_tensor(prompt) if isinstance(prompt, Tensor | np.ndarray | list) else None
        if audio is None or not audio.is_floating_point() or not (audio.ndim == 1 or list(audio.shape) == shape):
            raise TypeError(f"This model's prompt is one channel of audio as floats, or its features of shape {shape}.")
        audio = audio.detach().to("cpu", torch.float32, copy=True).contiguous()
        if not audio.numel() or not audio.isfinite().all():
            raise ValueError("The audio is empty, or holds NaN or infinity.")
        if audio.ndim == 2:
            return audio
        rate, most = self._extract.sampling_rate, self._extract.n_samples
        if len(audio) > most:
            raise ValueError(
                f"The audio lasts {len(audio) / rate:.1f} s at {rate} Hz, past the context of {most / rate:g} s."
            )
        features: Tensor = self._extract(audio.numpy(), sampling_rate=rate, return_tensors="pt").input_features[0]
        return features.float().contiguous()

    @functools.cached_property
    def _extract(self) -> Any:
        if importlib.util.find_spec("transformers") is None:
            raise ImportError("Audio needs transformers: pip install 'torchkiln[hf]'")
        import transformers

        assert self.description.audio_shape
        bins, frames = self.description.audio_shape
        return transformers.WhisperFeatureExtractor(feature_size=bins, chunk_length=frames // _FRAMES_A_SECOND)
